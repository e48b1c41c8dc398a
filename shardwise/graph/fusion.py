"""The fused_linear_param_grad_add pass: a weight gradient is added into its accumulator as it is computed.

After `products` has canonicalized, one pattern is left: a sum with x.T @ dout among its terms, and perhaps
another with dout.sum(0) among its terms.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardwise.comm.devices import Array
from shardwise.comm.dtypes import working_dtype
from shardwise.graph.products import Contraction, Finder
from shardwise.graph.program import Node, Program, Value, expand, op_nodes, reshard_node
from shardwise.layout import TensorSpec
from shardwise.runtime.call import Call
from shardwise.runtime.ops.matmul import fused_op

View = tuple[Value, tuple[int, ...]]


@dataclass(eq=False)
class _Sum:
    """A node whose result is `others` plus `terms`."""

    node: Node
    others: list[Value]
    terms: list[Contraction]


def fuse_weight_gradients(program: Program) -> Program:
    finder = Finder(program)
    position: dict[Node | None, int] = {node: at for at, node in enumerate(program.nodes)}
    position[None] = len(program.nodes)
    biases: dict[Any, list[_Sum]] = {}
    for node in program.nodes:
        for index, operand in enumerate(_terms(node, ndim=1)):
            if (term := finder.column_sum(operand)) and (views := term.arranged()):
                others = [*node.operands[:index], *node.operands[index + 1 :]]
                biases.setdefault(finder.origin(*views[0]), []).append(_Sum(node, others, [term]))

    def can_meet(first: Node, second: Node) -> bool:
        first, second = sorted((first, second), key=position.__getitem__)
        return all(position[reader] > position[second] for reader in finder.readers[first.output])

    rewritten: dict[Node, list[Node]] = {}
    for node in program.nodes:
        if (weight := _weight_sum(node, finder)) is None:
            continue
        views = weight.terms[-1].arranged() or []
        choices: list[tuple[_Sum | None, bool]] = [
            (bias, side == 0)
            for side in (1, 0)
            for bias in biases.get(finder.origin(*views[side]), ())
            if bias.node not in rewritten and can_meet(node, bias.node)
        ]
        for bias, of_first in choices + [(None, False)] * (node.call.op is not fused_op):
            if nodes := _Rewrite(finder, node.source).fused(weight, bias, of_first):
                earlier, later = sorted((node, bias.node if bias else node), key=position.__getitem__)
                rewritten[earlier], rewritten[later] = [], nodes
                break
    return program.with_nodes([new for node in program.nodes for new in rewritten.get(node, (node,))])


def _terms(node: Node, ndim: int) -> tuple[Value, ...]:
    """The operands of a sum of tensors of one shape."""
    if node.call.op.name not in ("add", "add_n") or node.output.spec.ndim != ndim or len(node.operands) < 2:
        return ()
    alike = all(type(term) is Value and term.spec.shape == node.output.spec.shape for term in node.operands)
    return node.operands if alike else ()


def _weight_sum(node: Node, finder: Finder) -> _Sum | None:
    if node.call.op is fused_op and node.name != "matmul" and not node.attrs["has_bias"]:
        # Already fused, as `backward` writes it; it may still take a bias along.
        x, dout, accumulator, _ = node.operands
        rows = tuple(range(x.spec.ndim - 1))
        term = Contraction(((x, (*rows, "in")), (dout, (*rows, "out"))), ("in", "out"))
        return _Sum(node, [accumulator], [term]) if rows else None
    operands = _terms(node, ndim=2)
    found = {operand: finder.product(operand) for operand in operands}
    terms = {operand: term for operand, term in found.items() if term and _is_weight_gradient(term, finder)}
    if terms and len(terms) == len(operands):
        del terms[operands[0]]
    return _Sum(node, [o for o in operands if o not in terms], list(terms.values())) if terms else None


def _is_weight_gradient(term: Contraction, finder: Finder) -> bool:
    """A product with a parameter is a layer's output or dx, unless it sums over the rows of both factors."""
    views = [finder.untransposed(*view) for view in term.arranged() or ()]
    over_rows = all(order[-1] == len(order) - 1 for _, order in views)
    return bool(views) and (over_rows or not any(finder.origin(*view)[0].is_parameter for view in views))


class _Rewrite:
    def __init__(self, finder: Finder, source: str) -> None:
        self.finder, self.source = finder, source
        self.nodes: list[Node] = []

    def fused(self, weight: _Sum, bias: _Sum | None, bias_of_first: bool) -> list[Node] | None:
        """The nodes that replace the sums; None if they would send more, round sooner or hold more."""
        sums = [weight, bias] if bias else [weight]
        totals = [self._total(each.others) for each in sums]
        for term in weight.terms:
            x, dout = (self._viewed(view) for view in term.arranged() or ())
            count = len(sums) if term is weight.terms[-1] else 1
            node = self._add_product(x, dout, totals[:count], bias_of_first and count == 2)
            pairs = list(zip(totals, node.results, strict=False))
            if any(new.spec.attr.dims_mapping != old.spec.attr.dims_mapping for old, new in pairs):
                return None
            totals[:count] = node.results
        for each, total in zip(sums, totals, strict=True):
            wanted = each.node.output
            if total.spec.dtype != wanted.spec.dtype:
                return None
            if any(term.itemsize > wanted.spec.dtype.itemsize for term in each.terms):
                return None
            move = reshard_node(total, total.spec, wanted.spec.attr, each.node.name, self.source)
            self.nodes.append(replace(move, outputs=(wanted,)))
        before = sum(term.cost for each in sums for term in each.terms)
        return self.nodes if sum(node.call.cost for node in self.nodes) <= before else None

    def _add_product(self, x: Value, dout: Value, totals: list[Value], bias_of_first: bool) -> Node:
        dweight, dbias = (*totals, None)[:2]
        assert dweight is not None
        attrs = {
            "multi_precision": dweight.spec.dtype != np.result_type(x.spec.dtype, dout.spec.dtype),
            "has_bias": dbias is not None,
        }
        specs = [operand and operand.stored for operand in (x, dout, dweight, dbias)]
        if bias_of_first:
            call = _mirrored(fused_op.work_out(_mirror_operands(specs), None, attrs))
        else:
            call = fused_op.work_out(specs, None, attrs)
        self.nodes += expand(call, (x, dout, dweight, dbias), attrs, self.source)
        return self.nodes[-1]

    def _total(self, terms: list[Value]) -> Value:
        return terms[0] if len(terms) == 1 else self._emit("add_n", terms)

    def _viewed(self, view: View) -> Value:
        value, order = self.finder.untransposed(*view)
        return value if order == tuple(sorted(order)) else self._emit("transpose", [value], axes=order)

    def _emit(self, name: str, operands: list[Value], **attrs: Any) -> Value:
        self.nodes += op_nodes(name, operands, self.source, **attrs)
        return self.nodes[-1].output


def _transposed(spec: Any) -> TensorSpec:
    return TensorSpec(
        spec.shape[::-1], spec.attr.with_mapping(spec.attr.dims_mapping[::-1]), spec.dtype, spec.device
    )


def _mirror_operands(specs: Any) -> tuple[Any, ...]:
    return specs[1], specs[0], _transposed(specs[2]), specs[3]


def _mirrored(call: Call) -> Call:
    """The call for a weight stored as (out, in), whose gradient is dout.T @ x, from that for (in, out)."""
    given, ready = _mirror_operands(call.inputs), _mirror_operands(call.ready)
    transfers = tuple(
        (index, transfer)
        for index, (old, new) in enumerate(zip(given, ready, strict=True))
        for _, transfer in reshard_node(Value(old), old, new.attr, "", "").call.transfers
    )
    return Call(
        _mirrored_op, call.label, given, ready, transfers, (_transposed(call.output), call.outputs[1])
    )


def _bias_of_first(dout: Array, x: Array, dweight: Array, dbias: Array, *, site: Any, **attrs: Any) -> Any:
    dweight, _ = fused_op.kernel(dout, x, dweight, None, site=site, **attrs | {"has_bias": False})
    dtype = site.outputs[1].dtype
    sums = dout.sum(axis=tuple(range(dout.ndim - 1)), dtype=working_dtype(dtype))
    return dweight, (dbias + sums).astype(dtype, copy=False)


_mirrored_op = copy.copy(fused_op)
_mirrored_op.kernel = _bias_of_first
