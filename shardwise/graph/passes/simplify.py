"""Rewrites that keep a program's values. They depend on specs alone, so every rank makes the same."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from shardwise.comm.plan import reshard_cost
from shardwise.graph.passes.buckets import merge_small_reductions
from shardwise.graph.passes.weight_gradients import fuse_weight_gradients
from shardwise.graph.program import Node, Program, Value, op_nodes, reshard_node
from shardwise.runtime.deferred import is_deferrable
from shardwise.runtime.op import OPS


def optimize(program: Program) -> Program:
    for rewrite in (
        drop_dead_code,
        share_repeats,
        scatter_reductions,
        fuse_weight_gradients,
        fold_scalings,
        drop_dead_code,
        merge_small_reductions,
    ):
        program = rewrite(program)
    return program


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
        if any(value in renamed for value in node.inputs):
            operands = tuple([renamed.get(o, o) if type(o) is Value else o for o in node.operands])
            node = replace(node, operands=operands)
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
    if node.is_recomputed or any(spec and spec.gathered for spec in node.call.inputs):
        # Like recomputed activations, a fully sharded parameter is gathered again to be freed in between.
        return node
    if node.is_reshard:
        return node.operands[0], node.output.spec.attr
    if not node.inputs:
        # Two tensors that start out equal, such as an optimizer's moments, each need their own memory.
        return node
    operands = tuple([o if type(o) is Value else (type(o), repr(o)) for o in node.operands])
    attrs = tuple([(name, type(v), repr(v) if type(v) is float else v) for name, v in node.attrs.items()])
    return node.call.op, operands, node.call.outputs, attrs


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
            joined = reshard_node(before.operands[0], given, layout, before.call.label, before.source)
            if joined.call.cost < before.call.cost + node.call.cost:
                call = node.call.op.make_call([given], layout, joined.attrs)
                node = producers[node.output] = replace(joined, call=call, outputs=node.outputs)
        nodes.append(node)
    return drop_dead_code(program.with_nodes(nodes))


def fold_scalings(program: Program) -> Program:
    """Make y + a * x one op, for a number a, as eager mode does."""
    producers, readers = program.producers(), program.readers()

    def folded(node: Node, at: int) -> list[Node] | None:
        term, y, spec = node.operands[at], node.operands[1 - at], node.output.spec
        product = producers.get(term) if type(term) is Value else None
        if product is None or product.name != "multiply" or len(readers[term]) > 1:
            return None
        x, factor = product.operands[:: 1 if getattr(product.call.inputs[0], "shape", ()) else -1]
        if not all(type(value) is Value and value.spec is spec for value in (x, y, term)):
            return None
        nodes: list[Node] = []
        if type(factor) is Value:
            if factor.spec.shape or factor.spec.dtype != spec.dtype:
                return None
            if node.name == "subtract":
                nodes = op_nodes("negative", [factor], node.source)
                factor = nodes[-1].output
        else:
            factor = spec.dtype.type(factor) * (-1 if node.name == "subtract" else 1)
        call = OPS["add_scaled"].make_call([spec, spec, getattr(factor, "spec", factor)], None, {})
        return [*nodes, Node(call, (y, x, factor), {}, node.outputs, node.source, node.is_recomputed)]

    nodes: list[Node] = []
    for node in program.nodes:
        places = {"add": (1, 0), "subtract": (1,)}.get(node.name, ())
        found = (folded(node, at) for at in places if is_deferrable(node.output.spec))
        nodes += next(filter(None, found), [node])
    return program.with_nodes(nodes)
