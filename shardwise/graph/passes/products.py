"""Canonical forms: however a weight or bias gradient is spelled, this finds the tensors it is made of."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shardwise.backend.dtypes import is_inexact
from shardwise.graph.program import Node, Program, Value
from shardwise.layout import normalize_axes

Labels = tuple[Hashable, ...]


class View(NamedTuple):
    """A tensor with its axes in `order`: first the rows, which are summed over, and then `features` more."""

    value: Value
    order: tuple[int, ...]
    features: int

    @property
    def has_rows_first(self) -> bool:
        """Whether the tensor itself ends in the features."""
        return self.order[-self.features :] == tuple(range(len(self.order)))[-self.features :]


@dataclass(frozen=True)
class Contraction:
    """One tensor or the product of two, summed over the labels that `result` lacks."""

    factors: tuple[tuple[Value, Labels], ...]
    result: Labels
    cost: int = 0
    """Of the reshards on the way to the result."""
    itemsize: int = 0
    """In which those reshards sum their terms."""

    def arranged(self) -> list[View]:
        """The factors as x and dout of x.T @ dout, or as dout of dout.sum(0); empty if it is neither."""
        summed = [label for label in self.factors[0][1] if label not in self.result]
        for factors in (self.factors, self.factors[::-1]):
            views, rest = [], self.result
            for value, labels in factors:
                count = len(labels) - len(summed)
                order, rest = (*summed, *rest[:count]), rest[count:]
                if summed and count > 0 and set(order) == set(labels) and len(order) == len(labels):
                    views.append(View(value, tuple(map(labels.index, order)), count))
            if len(views) == len(factors) and not rest:
                return views
        return []


def _from_signature(node: Node) -> Contraction | None:
    """A product's rule already says which axes meet."""
    if node.name not in ("matmul", "einsum") or len(node.inputs) != 2:
        return None
    signature = node.signature()
    factors = tuple(zip(node.inputs, (axes or () for axes in signature.inputs), strict=False))
    if any(None in labels for _, labels in factors):
        return None
    return Contraction(factors, signature.outputs[0] or ())


def _transposed(found: Contraction, node: Node) -> Contraction:
    return replace(found, result=tuple(found.result[axis] for axis in _order(node)))


def _summed(found: Contraction, node: Node) -> Contraction | None:
    axes = normalize_axes(node.attrs.get("axis"), len(found.result))
    kept = tuple(label for axis, label in enumerate(found.result) if axis not in axes)
    return None if node.attrs.get("keepdims") else replace(found, result=kept)


def _resharded(found: Contraction, node: Node) -> Contraction | None:
    if node.output.spec.mesh != node.operands[0].spec.mesh:
        return None
    itemsize = node.output.spec.dtype.itemsize if node.call.cost else 0
    return replace(found, cost=found.cost + node.call.cost, itemsize=max(found.itemsize, itemsize))


def _cast(found: Contraction, _: Node) -> Contraction:
    return found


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
        return self._followed(_from_signature(steps[0]), steps) if steps else None

    def column_sum(self, value: Value) -> Contraction | None:
        steps = [step for step in self._steps_to(value) if step.name in _AFTERWARDS]
        first = next((at for at, step in enumerate(steps) if step.name == "sum"), None)
        if first is None:
            return None
        summed = steps[first].operands[0]
        labels = tuple(range(summed.spec.ndim))
        start = _summed(Contraction(((summed, labels),), labels), steps[first])
        return self._followed(start, steps[first:])

    def untransposed(self, view: View) -> View:
        """The same view, taken of what its value is a transpose of."""
        while (node := self.producers.get(view.value)) is not None and node.name == "transpose":
            view = View(node.operands[0], tuple(_order(node)[axis] for axis in view.order), view.features)
        return view

    def origin(self, view: View) -> tuple[Value, tuple[int, ...]]:
        """The tensor and axes that a view's features come from, behind reshapes of its rows."""
        while True:
            view = self.untransposed(view)
            node = self.producers.get(view.value)
            if node is not None and node.name in ("reshard", "stored_as"):
                view = view._replace(value=node.operands[0])
            elif node is not None and node.name == "reshape" and _reshapes_only_rows(node, view):
                view = view._replace(value=node.operands[0], order=tuple(range(node.operands[0].spec.ndim)))
            else:
                return view.value, view.order[-view.features :]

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


def _reshapes_only_rows(reshape: Node, view: View) -> bool:
    old, new = reshape.operands[0].spec.shape, reshape.output.spec.shape
    return view.has_rows_first and old[-view.features :] == new[-view.features :]
