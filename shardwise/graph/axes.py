"""Which axes of a program's values the rules tie together."""

from __future__ import annotations

from collections.abc import Iterator

from shardwise.graph.program import Node, Value

Axis = tuple[Value, int]


def tied_axes(node: Node) -> Iterator[list[Axis]]:
    """Each group of axes, of the operands and results, that the op's rule splits alike."""
    if node.call.op.name == "relabel":
        return
    signature = node.signature()
    groups: dict[object, list[Axis]] = {}
    for values, tensors in ((node.operands, signature.inputs), (node.outputs, signature.outputs)):
        for value, factors in zip(values, tensors, strict=False):
            for axis, factor in enumerate(factors or () if type(value) is Value else ()):
                if factor is not None:
                    groups.setdefault(factor, []).append((value, axis))
    yield from groups.values()
