"""A picture of which rank holds which block. It is drawn from the layout alone, so nothing is sent."""

from __future__ import annotations

import html
import sys
from collections.abc import Sequence
from typing import TextIO

from shardwise.comm.world import rank
from shardwise.errors import DTypeError
from shardwise.layout import TensorSpec, parts
from shardwise.runtime.tensor import DistTensor

_MOST_PARTS = 8
_MOST_RANKS = 6
_GAP = "..."


def visualize(x: DistTensor | TensorSpec, *, file: TextIO | None = None) -> None:
    """Draw the blocks of a tensor or spec: as a table in a notebook, else as text.

    For a tensor only rank 0 draws, unless `file` is given. A TensorSpec needs no MPI.
    """
    if not isinstance(x, DistTensor | TensorSpec):
        raise DTypeError(f"visualize draws a DistTensor or a TensorSpec, not {type(x).__name__}")
    if isinstance(x, DistTensor) and file is None and rank() != 0:
        return
    picture = Picture(x._spec if isinstance(x, DistTensor) else x)
    ipython = sys.modules.get("IPython")
    if file is None and ipython and ipython.get_ipython():
        ipython.display.display(picture)
    else:
        print(picture, file=file)


class Picture:
    """The last axis runs across, and the others down."""

    def __init__(self, spec: TensorSpec) -> None:
        layout, mesh = spec.attr, spec.mesh
        self.title = f"{spec} on a mesh of shape {mesh.shape}"
        self.note = f"The value is the {layout.reduction} of the terms." if layout.partial else ""
        across = layout.dims_mapping[-1] if spec.ndim else ()
        down = [dim for dims in layout.dims_mapping[:-1] for dim in dims]
        holders: dict[tuple[int, int], dict[int, list[int]]] = {}
        for member in mesh.ranks:
            cell = holders.setdefault((mesh.index(member, down), mesh.index(member, across)), {})
            cell.setdefault(mesh.index(member, layout.partial), []).append(member)

        def row_label(row: int) -> str:
            box = spec.box(holders[row, 0][0][0])[:-1]
            return ", ".join(map(_span, box))

        rows, columns = _shown(mesh.count(down)), _shown(mesh.count(across))
        spans = parts(spec.shape[-1], mesh.count(across)) if spec.ndim else None
        self.columns = [_GAP if c is None else _span(spans[c]) if spans else "" for c in columns]
        self.rows = [_GAP if row is None else row_label(row) for row in rows]
        self.cells = [
            [
                [_GAP] if row is None or column is None else _cell(spec, list(holders[row, column].values()))
                for column in columns
            ]
            for row in rows
        ]

    def __repr__(self) -> str:
        margin = max(map(len, self.rows))
        width = 2 + max(map(len, [*self.columns, *(t for row in self.cells for cell in row for t in cell)]))

        def line(label: str, texts: Sequence[str], wall: str) -> str:
            return f"{label:>{margin}} {wall}{''.join(text.center(width) + wall for text in texts)}".rstrip()

        rule = line("", ["-" * width] * len(self.columns), "+")
        lines = [self.title, line("", self.columns, " "), rule]
        for label, row in zip(self.rows, self.cells, strict=True):
            for index in range(max(map(len, row))):
                texts = [cell[index] if index < len(cell) else "" for cell in row]
                lines.append(line("" if index else label, texts, "|"))
            lines.append(rule)
        return "\n".join(filter(None, [*lines, self.note]))

    def _repr_html_(self) -> str:
        lines = [f"<table><caption>{html.escape(f'{self.title}. {self.note}')}</caption>"]
        lines.append("<tr><th></th>" + "".join(f"<th>{label}</th>" for label in self.columns) + "</tr>")
        for down, (label, row) in enumerate(zip(self.rows, self.cells, strict=True)):
            cells = [
                f'<td style="background:hsl({(down * len(row) + across) * 137 % 360},60%,85%);color:black;'
                f'text-align:center;padding:1em">{"<br>".join(cell)}</td>'
                for across, cell in enumerate(row)
            ]
            lines.append(f"<tr><th>{label}</th>{''.join(cells)}</tr>")
        return "\n".join([*lines, "</table>"])


def _cell(spec: TensorSpec, terms: list[list[int]]) -> list[str]:
    """A line for each term, naming the ranks that hold a copy of it."""
    prefix = "term: " if spec.attr.partial else ""
    lines = [_GAP if index is None else prefix + _listed(terms[index]) for index in _shown(len(terms), 4)]
    return [*lines, "(empty)"] if 0 in spec.local_shape(terms[0][0]) else lines


def _listed(ranks: list[int]) -> str:
    names = [_GAP if index is None else str(ranks[index]) for index in _shown(len(ranks), _MOST_RANKS)]
    return ("rank " if len(ranks) == 1 else "ranks ") + ",".join(names)


def _shown(count: int, most: int = _MOST_PARTS) -> list[int | None]:
    """The indices to draw, with None for a stretch that is left out."""
    return list(range(count)) if count <= most else [0, 1, None, count - 1]


def _span(indices: range) -> str:
    return f"{indices.start}:{indices.stop}"
