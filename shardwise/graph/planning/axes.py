"""Which axes of a program's values the rules tie together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shardwise.graph.planning.trace import Trace
from shardwise.graph.program import Node, Value
from shardwise.runtime.tensor import DistTensor

# Those that touch the most bytes; more would only slow a search.
MOST_FAMILIES = 12

Axis = tuple[Value, int]


def tied_axes(node: Node) -> Iterator[list[Axis]]:
    """Each group of axes, of the operands and results, that the op's rule splits alike."""
    signature = node.signature()
    groups: dict[object, list[Axis]] = {}
    for values, tensors in ((node.operands, signature.inputs), (node.outputs, signature.outputs)):
        for value, factors in zip(values, tensors, strict=False):
            for axis, factor in enumerate(factors or () if type(value) is Value else ()):
                if factor is not None:
                    groups.setdefault(factor, []).append((value, axis))
    yield from groups.values()


@dataclass(eq=False)
class Family:
    """Classes of tied axes that repeat from layer to layer, such as the heads, and are split alike."""

    axes: dict[DistTensor, int] = field(default_factory=dict)
    """The axis that it takes of each input that has one."""
    values: dict[Value, int] = field(default_factory=dict)
    """And of each value."""
    nodes: set[Node] = field(default_factory=set)
    nbytes: int = 0

    def suits(self, other: Family) -> bool:
        """Whether one mesh dim can split both, because no op has both."""
        return self.nodes.isdisjoint(other.nodes)


def find_families(trace: Trace) -> list[Family]:
    from scipy.cluster.hierarchy import DisjointSet

    groups = [(node, group) for node in trace.program.nodes for group in tied_axes(node)]
    ties = DisjointSet(axis for _, group in groups for axis in group)
    for _, group in groups:
        for axis in group[1:]:
            ties.merge(group[0], axis)
    classes: dict[Axis, Family] = {}
    for tensor, value in trace.held.items():
        for index, length in enumerate(tensor.shape):
            if length > 1 and (value, index) in ties:
                classes.setdefault(ties[value, index], Family()).axes.setdefault(tensor, index)
    data = {
        tensor for tensor in trace.arguments if tensor in trace.held and not trace.held[tensor].is_parameter
    }
    for axis in _gathered_axes(trace):
        if axis in ties and data.isdisjoint(classes.get(ties[axis], Family()).axes):
            classes.pop(ties[axis], None)
    for node, group in groups:
        if (found := classes.get(ties[group[0]])) is not None:
            found.nodes.add(node)
            found.values.update(group)
            found.nbytes += sum(value.spec.nbytes for value, _ in group)

    alike: dict[Any, list[Family]] = {}
    for found in classes.values():
        families = alike.setdefault(tuple(sorted((t.shape, axis) for t, axis in found.axes.items())), [])
        # In a stack of square layers, neighboring classes meet in a product, so every other one joins.
        family = next(filter(found.suits, families), None)
        if family is None:
            families.append(found)
        else:
            family.axes |= found.axes
            family.values |= found.values
            family.nodes |= found.nodes
            family.nbytes += found.nbytes
    everything = [family for families in alike.values() for family in families]
    return sorted(everything, key=lambda family: -family.nbytes)[:MOST_FAMILIES]


def _gathered_axes(trace: Trace) -> Iterator[Axis]:
    """Splitting parameters along these would only make a worse form of full sharding."""
    for node in trace.program.nodes:
        if node.call.op.cost.gathers:
            for value, factors in zip(node.operands, node.signature().inputs, strict=False):
                yield from ((value, axis) for axis, factor in enumerate(factors or ()) if factor is None)
