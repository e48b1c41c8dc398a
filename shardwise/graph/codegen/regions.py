"""A rank's box of the frame, cut until no pad, roll, assignment or halo has an edge inside a part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise.graph.codegen.expressions import (
    Apply,
    Cases,
    Constant,
    Index,
    Read,
    Reduce,
    View,
    plain_index,
)
from shardwise.graph.codegen.group import Group, narrowed
from shardwise.graph.program import Value
from shardwise.layout import Box


class Memory(NamedTuple):
    """Where the elements `box` of a tensor lie: in which of the call's arrays, and there in bytes."""

    array: int
    box: Box
    offset: int
    strides: tuple[int, ...]


class Term(NamedTuple):
    """A step of the arithmetic. Its arguments are earlier terms."""

    name: str
    dtype: np.dtype
    arguments: tuple[int, ...] = ()
    detail: Any = None
    """A load's access, a number's place, a constant's bytes, or the variables that a reduction runs over."""


class Access(NamedTuple):
    """The bytes to the region's corner, and to the next element along each variable that it follows."""

    array: int
    offset: int
    strides: dict[int, int]
    itemsize: int


class _Straddles(Exception):
    """With a variable, and the value at which its range must be cut."""


class Region:
    """The first variables run over the frame's axes. Reductions inside add their own."""

    def __init__(self, group: Group, box: Box, inputs: dict[Value, list[Memory]], zeros: int) -> None:
        """`inputs` lists the rank's own block first. The array `zeros` holds a zero."""
        self.box, self.ranges = box, list(box)
        self.terms: dict[Term, int] = {}
        self.accesses: list[Access] = []
        self._group, self._inputs, self._zeros = group, inputs, zeros
        self._known: dict[tuple[Any, Index], int] = {}
        self.results = [self._term(body, plain_index(group.frame.shape)) for _, body, _ in group.bodies()]

    def _term(self, expression: Any, index: Index) -> int:
        definitions = self._group.definitions
        while type(expression) is View or (type(expression) is Read and expression.operand in definitions):
            if isinstance(expression, View):
                expression, index = expression.source, expression.source_index(index)
            else:
                expression = definitions[expression.operand]
        source = expression.operand if isinstance(expression, Read) else expression
        is_load = type(source) is Value
        key = (source if is_load else expression, index)
        if key in self._known:
            return self._known[key]
        dtype = expression.dtype
        if is_load:
            found = self._load(dtype, self._find(self._inputs[source], index), index)
        elif type(expression) is Read:
            found = self._add(Term("number", dtype, (), self._group.operands.index(expression.operand)))
        elif type(expression) is Constant:
            found = self._add(Term("constant", dtype, (), dtype.type(expression.value).tobytes()))
        elif type(expression) is Apply:
            arguments = tuple(map(self._term, expression.arguments, [index] * len(expression.arguments)))
            found = self._add(Term(expression.name, dtype, arguments))
        elif type(expression) is Cases:
            found = self._case(expression, index)
        else:
            found = self._reduce(expression, index)
        self._known[key] = found
        return found

    def _add(self, term: Term) -> int:
        return self.terms.setdefault(term, len(self.terms))

    def _case(self, cases: Cases, index: Index) -> int:
        chosen = next((piece for box, piece in cases.pieces if self._holds(box, index)), cases.otherwise)
        if chosen is not None:
            return self._term(chosen, index)
        # A load, so that the edges of a padded tensor share one loop.
        nowhere = Memory(self._zeros, (range(1),) * len(index), 0, (0,) * len(index))
        return self._load(cases.dtype, nowhere, index)

    def _reduce(self, reduce: Reduce, index: Index) -> int:
        variables = tuple(range(len(self.ranges), len(self.ranges) + len(reduce.axes)))
        self.ranges += map(range, reduce.lengths)
        body = self._term(reduce.body, reduce.body_index(index, variables))
        return self._add(Term(reduce.kind, reduce.dtype, (body,), variables))

    def _holds(self, box: Box, index: Index) -> bool:
        inside = narrowed(self.ranges, index, box)
        for variable, (part, whole) in enumerate(zip(inside or (), self.ranges, strict=False)):
            if part != whole:
                raise _Straddles(variable, part.start if part.start > whole.start else part.stop)
        return inside is not None

    def _find(self, candidates: list[Memory], index: Index) -> Memory:
        taken = [coordinate.over(self.ranges) for coordinate in index]
        for memory in candidates:
            pairs = zip(taken, memory.box, strict=True)
            in_step = all(
                own[0] in held and (len(own) == 1 or not own.step % held.step) for own, held in pairs
            )
            if in_step and self._holds(memory.box, index):
                return memory
        # The piece that holds the first element has other steps than this read, so that one is cut off.
        variable = next(at.variable for at, own in zip(index, taken, strict=True) if len(own) > 1)
        raise _Straddles(variable, self.ranges[variable].start + 1)

    def _load(self, dtype: np.dtype, memory: Memory, index: Index) -> int:
        return self._add(Term("load", dtype, (), self.access(memory, index, dtype)))

    def access(self, memory: Memory, index: Index, dtype: np.dtype) -> int:
        offset, strides = memory.offset, {}
        for coordinate, held, stride in zip(index, memory.box, memory.strides, strict=True):
            offset += (coordinate.over(self.ranges)[0] - held.start) // held.step * stride
            if coordinate.variable is not None:
                strides[coordinate.variable] = coordinate.step // held.step * stride
        self.accesses.append(Access(memory.array, offset, strides, dtype.itemsize))
        return len(self.accesses) - 1


def regions_of(group: Group, box: Box, inputs: dict[Value, list[Memory]], zeros: int) -> Sequence[Region]:
    found, boxes = [], [box] if all(box) else []
    while boxes:
        box = boxes.pop()
        try:
            found.append(Region(group, box, inputs, zeros))
        except _Straddles as straddles:
            axis, at = straddles.args
            halves = range(at, box[axis].stop), range(box[axis].start, at)
            boxes += [(*box[:axis], half, *box[axis + 1 :]) for half in halves]
    return found
