"""Canonical forms: however a weight or bias gradient is spelled, this finds the tensors it is made of."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np

from shardwise.comm.dtypes import is_inexact
from shardwise.graph.program import Node, Program, Value
from shardwise.layout import normalize_axes
from shardwise.runtime.ops.matmul import fused_op

Labels = tuple[Hashable, ...]


@dataclass(frozen=True)
class Contraction:
    """One tensor or the product of two, summed over the labels that `result` lacks."""

    factors: tuple[tuple[Value, Labels], ...]
    result: Labels
    cost: int = 0
    """Of the reshards on the way to the result."""
    itemsize: int = 0
    """In which those reshards sum their terms."""

    def arranged(self) -> list[tuple[Value, tuple[int, ...]]] | None:
        """For x.T @ dout or dout.sum(0): the factors in that order, each with the axis order it needs."""
        labels = self.factors[0][1]
        summed = [label for label in labels if label not in self.result]
        found = [
            (value, tuple(map(axes.index, (*summed, free))))
            for free in self.result
            for value, axes in self.factors
            if len(axes) == len(summed) + 1 and set(axes) == {*summed, free}
        ]
        return found if summed and len(found) == len(self.factors) == len(self.result) else None


def _from_signature(node: Node) -> Contraction | None:
    """A product's rule already says which axes meet."""
    operands = node.operands[:2]
    if any(type(operand) is not Value for operand in operands):
        return None
    if node.call.op is fused_op and node.name != "matmul":
        return None
    shapes = [operand and operand.spec.shape for operand in node.operands]
    signature = node.call.op.rule.signature(shapes, node.attrs)
    factors = tuple(zip(operands, map(tuple, signature.inputs[:2]), strict=True))  # type: ignore[arg-type]
    if any(None in labels for _, labels in factors):
        return None
    return Contraction(factors, signature.outputs[0] or ())


def _transposed(found: Contraction, node: Node) -> Contraction:
    return replace(found, result=tuple(found.result[axis] for axis in _order(node)))


def _summed(found: Contraction, node: Node) -> Contraction | None:
    axes = normalize_axes(node.attrs.get("axis"), len(found.result))
    kept = tuple(label for axis, label in enumerate(found.result) if axis not in axes)
    return None if node.attrs.get("keepdims") else replace(found, result=kept)


def _resharded(found: Contraction, node: Node) -> Contraction:
    itemsize = node.output.spec.dtype.itemsize if node.call.cost else 0
    return replace(found, cost=found.cost + node.call.cost, itemsize=max(found.itemsize, itemsize))


def _cast(found: Contraction, _: Node) -> Contraction:
    return found


_PRODUCTS = ("matmul", "einsum", fused_op.name)
_AFTERWARDS: dict[str, Callable[[Contraction, Node], Contraction | None]] = {
    "transpose": _transposed,
    "sum": _summed,
    "reshard": _resharded,
    "astype": _cast,
}


class Finder:
    """Looks only through values that have no other reader, since those would still have to be computed."""

    def __init__(self, program: Program) -> None:
        self.producers, self.readers = program.producers(), program.readers()

    def product(self, value: Value) -> Contraction | None:
        steps = self._steps_to(value)
        if not steps or steps[0].call.op.name not in _PRODUCTS:
            return None
        return self._followed(_from_signature(steps[0]), steps)

    def column_sum(self, value: Value) -> Contraction | None:
        steps = [step for step in self._steps_to(value) if step.name in _AFTERWARDS]
        first = next((at for at, step in enumerate(steps) if step.name == "sum"), None)
        if first is None:
            return None
        summed = steps[first].operands[0]
        labels = tuple(range(summed.spec.ndim))
        start = _summed(Contraction(((summed, labels),), labels), steps[first])
        return self._followed(start, steps[first:])

    def untransposed(self, value: Value, order: tuple[int, ...]) -> tuple[Value, tuple[int, ...]]:
        """The same view, taken of what `value` is a transpose of."""
        while (node := self.producers.get(value)) is not None and node.name == "transpose":
            value, order = node.operands[0], tuple(_order(node)[axis] for axis in order)
        return value, order

    def origin(self, value: Value, order: tuple[int, ...]) -> tuple[Value, int]:
        """The tensor and axis that a view's last axis comes from, behind reshapes of the other axes."""
        while True:
            value, order = self.untransposed(value, order)
            node = self.producers.get(value)
            if node is None or not (node.is_reshard or _keeps_last_axis(node, order[-1])):
                return value, order[-1]
            value = node.operands[0]
            order = order if node.is_reshard else tuple(range(value.spec.ndim))

    def _steps_to(self, value: Value) -> list[Node]:
        steps: list[Node] = []
        while (node := self.producers.get(value)) is not None and len(self.readers[value]) == 1:
            steps.append(node)
            if node.name not in _AFTERWARDS:
                break
            value = node.operands[0]
        return steps[::-1]

    def _followed(self, found: Contraction | None, steps: list[Node]) -> Contraction | None:
        if found is None:
            return None
        dtype = np.result_type(*(value.spec.dtype for value, _ in found.factors))
        if not is_inexact(dtype) or not all(np.can_cast(dtype, step.output.spec.dtype) for step in steps):
            return None
        for step in steps[1:]:
            found = found and _AFTERWARDS[step.name](found, step)
        return found


def _order(transpose: Node) -> tuple[int, ...]:
    ndim, axes = transpose.output.spec.ndim, transpose.attrs["axes"]
    return tuple(reversed(range(ndim))) if axes is None else normalize_axes(axes, ndim)


def _keeps_last_axis(node: Node, axis: int) -> bool:
    shape = node.output.spec.shape
    return (
        node.name == "reshape" and axis == len(shape) - 1 and node.operands[0].spec.shape[-1:] == shape[-1:]
    )
