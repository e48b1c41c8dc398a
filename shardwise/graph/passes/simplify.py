"""Dropping work that is dead or repeated, and joining reshards."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from shardwise.comm.plan import reshard_cost
from shardwise.graph.program import Node, Program, Value, reshard_node


def drop_dead_code(program: Program) -> Program:
    needed, kept = set(program.outputs), []
    for node in reversed(program.nodes):
        if not needed.isdisjoint(node.results):
            needed.update(node.inputs)
            kept.append(node)
    return program.with_nodes(kept[::-1])


def share_repeats(program: Program) -> Program:
    """Compute each expression and each reshard once, and drop reshards that lead nowhere or back."""
    first: dict[Any, tuple[Any, ...]] = {}
    renamed: dict[Value, Value] = {}
    kept = []
    for node in program.nodes:
        node = node.reading(renamed)
        if node.is_reshard and not node.call.transfers:
            same = node.operands
        else:
            same = first.setdefault(_expression(node), node.outputs)
        if same is node.outputs:
            kept.append(node)
            if node.is_reshard and _is_worth_keeping(node):
                first.setdefault((node.output, node.operands[0].spec.attr), node.operands)
        else:
            renamed.update(zip(node.outputs, same, strict=True))
    return program.with_nodes(kept, renamed)


def _expression(node: Node) -> Any:
    if node.context.is_recomputed or any(spec and spec.gathered for spec in node.call.inputs):
        # Like recomputed activations, a fully sharded parameter is gathered again to be freed in between.
        return node
    if node.is_reshard:
        return node.operands[0], node.output.spec.attr
    if not node.inputs:
        # Two tensors that start out equal, such as an optimizer's moments, each need their own memory.
        return node
    attrs = tuple([(name, type(v), repr(v) if type(v) is float else v) for name, v in node.attrs.items()])
    return node.call.op, node.operands, node.call.outputs, attrs


def _is_worth_keeping(node: Node) -> bool:
    """Whether a reshard's input should wait for a later reshard back, and spare it its traffic."""
    given, result = node.operands[0].spec, node.output.spec
    return not given.attr.partial and reshard_cost(result, given.attr) > 0


def scatter_reductions(program: Program) -> Program:
    """Join two reshards in a row, so that an allreduce and a slice of it become a reduce-scatter."""
    producers, readers = program.producers(), program.readers()
    nodes = []
    for node in program.nodes:
        before = producers.get(node.operands[0]) if node.is_reshard else None
        if before is not None and before.is_reshard and len(readers[before.output]) == 1:
            given, layout = before.call.inputs[0], node.output.spec.attr
            assert given is not None
            joined = reshard_node(before.operands[0], given, layout, before.call.label, before.context)
            if joined.call.cost < before.call.cost + node.call.cost:
                call = node.call.op.make_call([given], layout, joined.attrs)
                node = producers[node.output] = replace(joined, call=call, outputs=node.outputs)
        nodes.append(node)
    return drop_dead_code(program.with_nodes(nodes))
