"""Saving small allreduces, whose time is all latency."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from shardwise.graph.program import Node, Program, op_nodes, reshard_node
from shardwise.ops.buckets import Bucketer, pack_op, shard_bytes, unpack_op
from shardwise.runtime.call import Call

SMALL_BYTES = 32 * 1024


def merge_small_reductions(program: Program) -> Program:
    """Each reduction waits until a result is needed, and then goes with all others that are ready."""
    end = len(program.nodes)
    position: dict[Node | None, int] = {node: at for at, node in enumerate(program.nodes)} | {None: end}
    readers = program.readers()
    born = {value: position[node] for value, node in program.producers().items()}
    bucketer, buckets = Bucketer(), {}
    for node in filter(_is_small_allreduce, program.nodes):
        term, needed = node.operands[0], min(position[reader] for reader in readers[node.output])
        buckets[node] = bucketer.add(node, term.spec, born.get(term, -1), needed)
        # Whatever reads this result must not be put into the same bucket, nor run before it.
        born[node.output] = end

    due: dict[int, list[Node]] = {}
    for bucket in bucketer.buckets:
        if len(bucket.members) > 1:
            due.setdefault(bucket.deadline, []).extend(_merged(bucket.members))
    nodes: list[Node] = []
    for at, node in enumerate(program.nodes):
        nodes += due.get(at, ())
        if node not in buckets or len(buckets[node].members) == 1:
            nodes.append(node)
    return program.with_nodes(nodes + due.get(end, []))


def reuse_small_reductions(program: Program) -> Program:
    """If a partial `s` is added up anyway, the total of `s / t` is worked out from that of `s`."""
    producers = program.producers()
    wanted = {node.operands[0]: node for node in program.nodes if _is_small_allreduce(node)}
    nodes: dict[Node, None] = {}
    for node in program.nodes:
        linear = producers.get(node.operands[0]) if _is_small_allreduce(node) else None
        if linear is not None and isinstance(linear.call.op.kernel, np.ufunc) and node not in nodes:
            terms = [value for value in linear.inputs if value.spec.attr.partial]
            if terms and all(term in wanted for term in terms):
                nodes.update({wanted[term]: None for term in terms})
                specs = tuple([spec and spec.with_attr(spec.attr.reduced()) for spec in linear.call.inputs])
                call = Call(linear.call.op, linear.attrs, specs, specs, (), node.call.outputs)
                operands = linear.reading({term: wanted[term].output for term in terms}).operands
                node = wanted[linear.output] = Node(call, operands, node.outputs, linear.context)
        nodes[node] = None
    return program.with_nodes(list(nodes))


def _is_small_allreduce(node: Node) -> bool:
    if not node.is_reshard:
        return False
    spec = node.operands[0].spec
    return (
        node.output.spec.attr is spec.attr.reduced()
        and spec.attr.reduction == "sum"
        and spec.mesh.count(spec.attr.partial) > 1
        and shard_bytes(spec) <= SMALL_BYTES
    )


def _merged(members: list[Node]) -> list[Node]:
    first, totals = members[0], tuple(node.output for node in members)
    (pack,) = op_nodes(pack_op, [node.operands[0] for node in members], first.context)
    packed = pack.output
    reduce = reshard_node(packed, packed.spec, packed.spec.attr.reduced(), first.call.label, first.context)
    (unpack,) = op_nodes(
        unpack_op, reduce.results, first.context, specs=tuple(total.spec for total in totals)
    )
    return [pack, reduce, replace(unpack, outputs=totals)]
