"""What each rank lacks of a group's inputs, as one exchange for them all. Pure."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwise.comm.plan import Transfer, packed_places
from shardwise.graph.codegen.expressions import Coordinate
from shardwise.graph.codegen.group import Group
from shardwise.layout import Box, DistAttr, TensorSpec, box_shape, parts


class Piece(NamedTuple):
    """Elements of one input, which lie in C order at a byte offset of a message or a buffer."""

    operand: int
    box: Box
    offset: int


class Halos:
    def __init__(self, group: Group) -> None:
        mesh, self._group = group.frame.mesh, group
        self._messages: dict[tuple[int, int], list[Piece]] = {}
        sizes = []
        for receiver in mesh.ranks if any(node.call.cost for node in group.members) else ():
            for sender, boxes in sorted(self._lacking(receiver).items()):
                pieces, offset = [], 0
                # Wide elements go first, so that all are aligned.
                for operand, box in sorted(boxes, key=lambda entry: -self._spec(entry[0]).dtype.itemsize):
                    pieces.append(Piece(operand, box, offset))
                    offset += _volume(box) * self._spec(operand).dtype.itemsize
                self._messages[sender, receiver] = pieces
                sizes.append((sender, receiver, offset))
        self.transfer: Transfer | None = None
        if sizes:
            layout = DistAttr(mesh, [list(range(mesh.ndim))])
            spec = TensorSpec((sum(size for *_, size in sizes),), layout, np.uint8, group.frame.device)
            self.transfer = Transfer(spec, layout, messages=tuple(sizes))

    def pieces(self, rank: int, sent: bool) -> tuple[list[Piece], int]:
        """Those in the buffer that a rank sends, or receives; and its length."""
        if self.transfer is None:
            return [], 0
        places, length = packed_places(self.transfer, rank, sent)
        pieces = [
            piece._replace(offset=place.start + piece.offset)
            for peer, place in places.items()
            for piece in self._messages[(rank, peer) if sent else (peer, rank)]
        ]
        return pieces, length

    def _spec(self, operand: int) -> TensorSpec:
        return self._group.operands[operand].spec

    def _lacking(self, rank: int) -> dict[int, list[tuple[int, Box]]]:
        wanted: dict[tuple[int, int], list[Box]] = {}
        for value, _, box in self._group.reads(self._group.frame.box(rank)):
            for holder, part in _by_holder(value.spec, tuple(map(_ascending, box)), rank):
                _join(wanted.setdefault((holder, self._group.operands.index(value)), []), part)
        lacking: dict[int, list[tuple[int, Box]]] = {}
        for (holder, operand), boxes in wanted.items():
            lacking.setdefault(holder, []).extend((operand, box) for box in boxes)
        return lacking


def _by_holder(spec: TensorSpec, box: Box, rank: int) -> Iterator[tuple[int, Box]]:
    """The parts of a box that other ranks hold, each from the replica that `rank` belongs to."""
    mesh, choices = spec.mesh, []
    for length, dims, wanted in zip(spec.shape, spec.attr.dims_mapping, box, strict=True):
        cuts = parts(length, mesh.count(dims))
        first, last = (
            bisect_right(cuts, at, key=lambda cut: cut.start) - 1 for at in (wanted[0], wanted[-1])
        )
        walk = Coordinate(0, wanted.step, wanted.start)
        inside = [(at, walk.within(cuts[at], [range(len(wanted))])) for at in range(first, last + 1)]
        choices.append([(at, _ascending(walk.over([steps]))) for at, steps in inside if steps])
    for choice in itertools.product(*choices):
        place = list(mesh.coordinate(rank))
        for dims, (at, _) in zip(spec.attr.dims_mapping, choice, strict=True):
            for dim in reversed(dims):
                at, place[dim] = divmod(at, mesh.shape[dim])
        position = 0
        for length, at in zip(mesh.shape, place, strict=True):
            position = position * length + at
        if mesh.ranks[position] != rank:
            yield mesh.ranks[position], tuple(part for _, part in choice)


def _ascending(indices: range) -> range:
    low, high = sorted((indices[0], indices[-1]))
    return range(low, high + 1, abs(indices.step) if high > low else 1)


def _volume(box: Box) -> int:
    return math.prod(box_shape(box))


def _join(boxes: list[Box], new: Box) -> None:
    """Add a box. Two become one where that sends no more."""
    for old in boxes:
        hull = tuple(map(_hull, old, new))
        if _volume(hull) <= _volume(old) + _volume(new):
            boxes.remove(old)
            return _join(boxes, hull)
    boxes.append(new)


def _hull(a: range, b: range) -> range:
    step = math.gcd(a.start - b.start, *(part.step for part in (a, b) if len(part) > 1))
    return range(min(a[0], b[0]), max(a[-1], b[-1]) + 1, step or 1)
