"""A fully sharded block's parameters travel as one transfer, and so do their gradients."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from shardwise.comm.bundles import BundleRoute
from shardwise.comm.plan import bundle_kind, bundled, plan_transfer
from shardwise.comm.world import rank
from shardwise.graph.program import Node, Program, Value
from shardwise.layout import Shape
from shardwise.ops.buckets import shard_bytes
from shardwise.rules import Rule, Signature
from shardwise.runtime.call import Call
from shardwise.runtime.dispatch import reshard_op

# However small a model's blocks are, a bundle may hold this much.
_ALWAYS_BUNDLED_BYTES = 64 * 1024
_LONGEST_PERIOD = 128


def _signature(*shapes: Shape, **_: Any) -> Signature:
    axes = tuple((None,) * len(shape) for shape in shapes)
    return Signature(axes, axes, shapes)


_bundle_op = copy.copy(reshard_op)
_bundle_op.rule = Rule(reshard_op.name, _signature)


class _BundleCall(Call):
    def __init__(self, calls: tuple[Call, ...]) -> None:
        transfer = bundled([call.transfers[0][1] for call in calls])
        given, results = tuple(call.inputs[0] for call in calls), tuple(call.output for call in calls)
        super().__init__(_bundle_op, calls[0].attrs, given, results, ((0, transfer),), results)

    @cached_property
    def _route(self) -> BundleRoute | None:
        steps = plan_transfer(self.transfers[0][1], rank())
        return BundleRoute(*steps) if steps else None

    def run(self, blocks: list[Any], donated: Sequence[int] = ()) -> Any:
        return blocks if self._route is None else self._route.run(blocks, self.label)


_bundle_call = lru_cache(maxsize=1024)(_BundleCall)


def fetches_parameters(node: Node) -> bool:
    return (
        node.is_reshard
        and bool(node.call.cost)
        and getattr(node.call.inputs[0], "gathered", None) is not None
    )


def bundle_parameters(program: Program) -> Program:
    fetches = _by_kind([node for node in program.nodes if fetches_parameters(node)], "all_gather")
    if not fetches:
        return program
    dims = {(kind.mesh, kind.dims) for kind in fetches}
    nodes = program.nodes
    for members in fetches.values():
        nodes = _fetched_together(nodes, members)
    for kind, members in _by_kind(
        [node for node in program.nodes if node.is_reshard], "reduce_scatter"
    ).items():
        if (kind.mesh, kind.dims) in dims:
            nodes = _reduced_together(nodes, members)
    return program.with_nodes(nodes)


def _by_kind(nodes: list[Node], name: str) -> dict[Any, list[Node]]:
    found: dict[Any, list[Node]] = {}
    for node in nodes:
        if node.call.cost and (kind := bundle_kind(node.call.transfers[0][1])) and kind.name == name:
            found.setdefault(kind, []).append(node)
    return found


def _bytes(node: Node) -> int:
    return max(shard_bytes(node.operands[0].spec), shard_bytes(node.output.spec))


def _block_bytes(members: list[Node]) -> float:
    """A program knows no modules, but a model's blocks show as the period with which the specs repeat."""
    numbers: dict[Any, int] = {}
    specs = np.array([numbers.setdefault(node.output.spec, len(numbers)) for node in members])
    periods = range(1, min(len(members) // 2, _LONGEST_PERIOD) + 1)
    period = max(periods, key=lambda shift: np.count_nonzero(specs[shift:] == specs[:-shift]), default=1)
    sums = np.convolve([_bytes(node) for node in members], np.ones(period, int), "valid")
    return max(np.median(sums), _ALWAYS_BUNDLED_BYTES)


def _joined(members: list[Node]) -> list[Node]:
    if len(members) < 2:
        return members
    call = _bundle_call(tuple(node.call for node in members))
    operands, outputs = tuple(n.operands[0] for n in members), tuple(n.output for n in members)
    return [Node(call, operands, outputs, members[0].context)]


def _fetched_together(nodes: list[Node], members: list[Node]) -> list[Node]:
    """Each bundle takes the place of its first member."""
    position = {node: at for at, node in enumerate(nodes)}
    born = {value: at for at, node in enumerate(nodes) for value in node.results}
    limit, room = _block_bytes(members), 0.0
    bundles: list[list[Node]] = []
    for node in members:
        if (
            _bytes(node) > room
            or born.get(node.operands[0], -1) >= position[bundles[-1][0]]
            or any(node.operands == other.operands for other in bundles[-1])
        ):
            bundles.append([])
            room = limit
        bundles[-1].append(node)
        room -= _bytes(node)
    replaced: dict[Node, list[Node]] = {node: [] for node in members}
    replaced |= {bundle[0]: _joined(bundle) for bundle in bundles}
    return [new for node in nodes for new in replaced.get(node, [node])]


def _reduced_together(nodes: list[Node], members: list[Node]) -> list[Node]:
    """Each bundle takes the place of its last member. Adding its results to `.grad` waits one bundle more."""
    limit, sizes = _block_bytes(members), {node: _bytes(node) for node in members}
    following = dict(zip(members, [*list(sizes.values())[1:], np.inf], strict=True))
    ordered: list[Node] = []
    bundle: list[Node] = []
    readers: list[list[Node]] = [[], []]
    late: set[Value] = set()

    def send() -> None:
        due = readers.pop(0)
        ordered.extend(due + _joined(bundle))
        late.difference_update(value for node in due for value in node.results)
        bundle.clear()
        readers.append([])

    for node in nodes:
        is_late = not late.isdisjoint(node.inputs)
        if is_late and (node in sizes or not _accumulates(node, late)):
            send()
            send()
            late.clear()
        elif is_late:
            readers[-1].append(node)
            late.update(node.results)
            continue
        if node not in sizes:
            ordered.append(node)
            continue
        bundle.append(node)
        late.add(node.output)
        if sum(map(sizes.__getitem__, bundle)) + following[node] > limit:
            send()
    return ordered + readers[0] + readers[1]


def _accumulates(node: Node, late: set[Value]) -> bool:
    """Whether it only combines a gradient's part with others of its size, so that waiting holds little."""
    part = next(value.spec for value in node.inputs if value in late)
    specs = [value.spec for value in node.inputs + node.results]
    return not node.call.cost and all((spec.shape, spec.attr) == (part.shape, part.attr) for spec in specs)
