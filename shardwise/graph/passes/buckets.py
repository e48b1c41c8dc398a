"""Merging small allreduces, whose time is all latency, into one message."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from shardwise.graph.program import Node, Program, op_nodes, reshard_node
from shardwise.layout import TensorSpec

SMALL_BYTES = 32 * 1024
BUCKET_BYTES = 1024 * 1024


@dataclass(eq=False)
class _Bucket:
    members: list[Node] = field(default_factory=list)
    nbytes: int = 0
    deadline: int = 0
    """The position of the first node that needs one of the results."""


def merge_small_reductions(program: Program) -> Program:
    """Each reduction waits until a result is needed, and then goes with all others that are ready."""
    end = len(program.nodes)
    position: dict[Node | None, int] = {node: at for at, node in enumerate(program.nodes)} | {None: end}
    readers = program.readers()
    born = {value: position[node] for value, node in program.producers().items()}
    filling: dict[Any, _Bucket] = {}
    buckets: dict[Node, _Bucket] = {}
    for node in filter(_is_small_allreduce, program.nodes):
        spec = node.operands[0].spec
        kind = (spec.mesh, tuple(spec.attr.partial.items()), spec.dtype, spec.device)
        bucket = filling.get(kind)
        needed = min(position[reader] for reader in readers[node.output])
        if (
            bucket is None
            or born.get(node.operands[0], -1) >= bucket.deadline
            or bucket.nbytes + _block_bytes(spec) > BUCKET_BYTES
        ):
            bucket = filling[kind] = _Bucket(deadline=needed)
        bucket.members.append(node)
        bucket.nbytes += _block_bytes(spec)
        bucket.deadline = min(bucket.deadline, needed)
        buckets[node] = bucket
        # Whatever reads this result must not be put into the same bucket, nor run before it.
        born[node.output] = end

    due: dict[int, list[Node]] = {}
    for bucket in dict.fromkeys(buckets.values()):
        if len(bucket.members) > 1:
            due.setdefault(bucket.deadline, []).extend(_merged(bucket.members))
    nodes: list[Node] = []
    for at, node in enumerate(program.nodes):
        nodes += due.get(at, ())
        if node not in buckets or len(buckets[node].members) == 1:
            nodes.append(node)
    return program.with_nodes(nodes + due.get(end, []))


def _is_small_allreduce(node: Node) -> bool:
    if not node.is_reshard:
        return False
    spec = node.operands[0].spec
    return (
        node.output.spec.attr is spec.attr.reduced()
        and spec.attr.reduction == "sum"
        and spec.mesh.count(spec.attr.partial) > 1
        and _block_bytes(spec) <= SMALL_BYTES
    )


def _block_bytes(spec: TensorSpec) -> int:
    return spec.nbytes // spec.mesh.count(spec.attr.sharded_dims)


def _merged(members: list[Node]) -> list[Node]:
    first, totals = members[0], tuple(node.output for node in members)
    (pack,) = op_nodes("pack", [node.operands[0] for node in members], first.source)
    packed = pack.output
    reduce = reshard_node(packed, packed.spec, packed.spec.attr.reduced(), first.call.label, first.source)
    (unpack,) = op_nodes("unpack", reduce.results, first.source, specs=tuple(total.spec for total in totals))
    return [pack, reduce, replace(unpack, outputs=totals)]
