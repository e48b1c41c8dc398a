"""One element of a tensor, as a function of its index."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardwise.layout import Box, Shape


class Coordinate(NamedTuple):
    """offset + step * variable. Without a variable it is fixed."""

    variable: Any
    step: int
    offset: int

    def over(self, ranges: Any) -> range:
        """The values that it takes while each variable runs through its range."""
        if self.variable is None:
            return range(self.offset, self.offset + 1)
        own = ranges[self.variable]
        return range(self.offset + self.step * own.start, self.offset + self.step * own.stop, self.step)

    def within(self, bounds: range, ranges: Any) -> range:
        """The part of its variable's range that keeps it between the bounds. A fixed one has range(1)."""
        own = range(1) if self.variable is None else ranges[self.variable]
        step = self.step or 1
        near, far = (bounds.start, bounds.stop) if step > 0 else (bounds.stop - 1, bounds.start - 1)
        low, high = (-((self.offset - edge) // step) for edge in (near, far))
        return range(max(low, own.start), min(high, own.stop))


Index = tuple[Coordinate, ...]
FIRST = Coordinate(None, 0, 0)


def plain_index(shape: Shape, variables: Sequence[Hashable] | None = None) -> Index:
    """A variable for each axis, by default its number."""
    names = range(len(shape)) if variables is None else variables
    return tuple([FIRST if n == 1 else Coordinate(name, 1, 0) for name, n in zip(names, shape, strict=True)])


@dataclass(eq=False)
class Read:
    """A Value, or a Number that is first converted to `dtype`."""

    dtype: np.dtype
    operand: Any


@dataclass(eq=False)
class Constant:
    dtype: np.dtype
    value: Any


@dataclass(eq=False)
class Apply:
    """A primitive of the printers, or a function of the C library."""

    dtype: np.dtype
    name: str
    arguments: tuple[Expression, ...]


@dataclass(eq=False)
class View:
    """The source at `index`, whose variables are this expression's axes."""

    dtype: np.dtype
    source: Expression
    index: Index

    def source_index(self, own: Index) -> Index:
        found = []
        for axis, step, offset in self.index:
            outer = FIRST if axis is None else own[axis]
            found.append(Coordinate(outer.variable, outer.step * step, outer.offset * step + offset))
        return tuple(found)


@dataclass(eq=False)
class Cases:
    """The expression of the box that holds the index; outside them all, `otherwise` or 0."""

    dtype: np.dtype
    pieces: list[tuple[Box, Expression]]
    otherwise: Expression | None


@dataclass(eq=False)
class Reduce:
    """sum, prod, max, min, argmax or argmin of `body`, which has `shape`."""

    dtype: np.dtype
    kind: str
    body: Expression
    shape: Shape
    axes: tuple[int, ...]
    keepdims: bool

    def body_index(self, own: Index, variables: Sequence[Hashable]) -> Index:
        """With one of `variables` for each reduced axis."""
        running = dict(zip(self.axes, plain_index(self.lengths, variables), strict=True))
        kept = iter(own if not self.keepdims else [c for a, c in enumerate(own) if a not in running])
        return tuple([running[axis] if axis in running else next(kept) for axis in range(len(self.shape))])

    @property
    def lengths(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)


Expression = Read | Constant | Apply | View | Cases | Reduce
