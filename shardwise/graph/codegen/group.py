"""Ops that one loop nest computes, and the parts of their inputs that a box of it reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardwise.graph.codegen.expressions import (
    Apply,
    Cases,
    Expression,
    Index,
    Read,
    Reduce,
    View,
    plain_index,
)
from shardwise.graph.program import Node, Value
from shardwise.layout import Box, TensorSpec


@dataclass(eq=False)
class Group:
    """The loops run over the `frame`: each rank over its own box. A root has its shape, or reduces that."""

    frame: TensorSpec
    position: int
    """Where in the program it runs."""
    roots: list[Node] = field(default_factory=list)
    members: dict[Node, Expression] = field(default_factory=dict)
    """The roots too, last first."""
    reduced: tuple[int, ...] | None = None
    """The axes of the frame that its reducing roots reduce."""
    evaluations: int = 0

    @cached_property
    def definitions(self) -> dict[Value, Expression]:
        return {node.output: expression for node, expression in self.members.items()}

    @cached_property
    def operands(self) -> list[Any]:
        """The Values from outside, and then the Numbers."""
        given = dict.fromkeys(o for node in reversed(self.members) for o in node.operands if o is not None)
        return sorted((o for o in given if o not in self.definitions), key=lambda o: type(o) is not Value)

    def bodies(self) -> Iterator[tuple[Node, Expression, Reduce | None]]:
        """Each root, what it computes at a point of the frame, and how it then reduces that."""
        for root in self.roots:
            expression = self.members[root]
            if type(expression) is Reduce and reduces_the_frame(expression):
                yield root, expression.body, expression
            else:
                yield root, expression, None

    def reads(self, box: Box) -> list[tuple[Value, Index, Box]]:
        """Each input, an index of it, and the elements that this box of the frame may read there."""
        found, seen = [], set()
        start = plain_index(self.frame.shape)
        stack: list[tuple[Any, Index, Box]] = [(body, start, box) for _, body, _ in self.bodies() if all(box)]
        while stack:
            expression, index, ranges = item = stack.pop()
            if item in seen:
                continue
            seen.add(item)
            if type(expression) is Read and expression.operand in self.definitions:
                stack.append((self.definitions[expression.operand], index, ranges))
            elif type(expression) is Read and type(expression.operand) is Value:
                found.append((expression.operand, index, tuple([at.over(ranges) for at in index])))
            elif type(expression) is View:
                stack.append((expression.source, expression.source_index(index), ranges))
            elif type(expression) is Apply:
                stack += [(argument, index, ranges) for argument in expression.arguments]
            elif type(expression) is Reduce:
                inner = expression.body_index(index, range(len(ranges), len(ranges) + len(expression.axes)))
                stack.append((expression.body, inner, (*ranges, *map(range, expression.lengths))))
            elif type(expression) is Cases:
                parts = [(piece, index, narrowed(ranges, index, to)) for to, piece in expression.pieces]
                stack += [part for part in parts if part[2] is not None]  # type: ignore[misc]
                if expression.otherwise is not None and all(part[2] != ranges for part in parts):
                    stack.append((expression.otherwise, index, ranges))
        return found


def reduces_the_frame(reduce: Reduce) -> bool:
    """As a root. A position is found by a loop of its own, since it cannot be added up box by box."""
    return not reduce.kind.startswith("arg")


def narrowed(ranges: Any, index: Index, box: Box) -> Box | None:
    """The part of the variables' ranges that keeps the index between the box's ends, if any does."""
    result = list(ranges)
    for coordinate, bounds in zip(index, box, strict=True):
        if not (inside := coordinate.within(bounds, result)):
            return None
        if coordinate.variable is not None:
            result[coordinate.variable] = inside
    return tuple(result)
