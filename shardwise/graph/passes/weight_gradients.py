"""The fused_linear_param_grad_add pass: a weight gradient is added into its accumulator as it is computed.

After `products` has canonicalized, one pattern is left: a sum with x.T @ dout among its terms, and perhaps
another with dout.sum(0) among its terms.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardwise.backend.devices import Array
from shardwise.backend.dtypes import working_dtype
from shardwise.graph.passes.products import Contraction, Finder, View
from shardwise.graph.program import Context, Node, Program, Value, expand, op_nodes, reshard_node
from shardwise.kernels.reference.products import IN_PLACE_FROM_ELEMENTS
from shardwise.layout import DistAttr, Shape, TensorSpec
from shardwise.ops.linalg.equations import LETTERS
from shardwise.ops.linalg.matmul import fused_op
from shardwise.rules import Rule, Signature
from shardwise.runtime.call import Call, Site
from shardwise.runtime.op import OPS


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
        for index, operand in enumerate(_terms(node)):
            if (term := finder.column_sum(operand)) and (views := term.arranged()):
                others = [*node.operands[:index], *node.operands[index + 1 :]]
                biases.setdefault(finder.origin(views[0]), []).append(_Sum(node, others, [term]))

    def can_meet(first: Node, second: Node) -> bool:
        first, second = sorted((first, second), key=position.__getitem__)
        return all(position[reader] > position[second] for reader in finder.readers[first.output])

    rewritten: dict[Node, list[Node]] = {}
    for node in program.nodes:
        if node in rewritten or (weight := _weight_sum(node, finder)) is None:
            continue
        if not program.is_agreed and _could_part_replicas(weight):
            continue
        views = weight.terms[-1].arranged()
        candidates: list[tuple[_Sum | None, bool]] = [
            (bias, side == 0)
            for side in (1, 0)
            for bias in biases.get(finder.origin(views[side]), ())
            if bias.node not in rewritten and bias.node is not node and can_meet(node, bias.node)
        ]
        for bias, of_x in candidates + [(None, False)] * (node.call.op is not fused_op):
            if nodes := _Rewrite(finder, node.context).fused(weight, bias, of_x):
                earlier, later = sorted((node, bias.node if bias else node), key=position.__getitem__)
                rewritten[earlier], rewritten[later] = [], nodes
                break
    return program.with_nodes([new for node in program.nodes for new in rewritten.get(node, (node,))])


def _could_part_replicas(weight: _Sum) -> bool:
    """Fusing changes the rounding, and a rank that keeps the product, or reads it, would not fuse."""
    total = weight.node.output.spec
    dtypes = {value.spec.dtype for term in weight.terms for value, _ in term.factors}
    rounds_alike = (
        total.size < IN_PLACE_FROM_ELEMENTS and dtypes == {total.dtype} and total.dtype.itemsize > 2
    )
    return total.attr.has_replicas and not rounds_alike and weight.node.call.op is not fused_op


def _terms(node: Node) -> tuple[Value, ...]:
    """The operands of a sum of tensors of one shape."""
    if node.call.op.name not in ("add", "add_n") or len(node.operands) < 2:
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
    operands = _terms(node)
    found = {operand: finder.product(operand) for operand in operands}
    terms = {operand: term for operand, term in found.items() if term and _is_weight_gradient(term, finder)}
    if terms and len(terms) == len(operands):
        del terms[operands[0]]
    return _Sum(node, [o for o in operands if o not in terms], list(terms.values())) if terms else None


def _is_weight_gradient(term: Contraction, finder: Finder) -> bool:
    """A product with a parameter is a layer's output or dx, unless it sums over the rows of both factors."""
    views = term.arranged()
    over_rows = all(finder.untransposed(view).has_rows_first for view in views)
    return bool(views) and (over_rows or not any(finder.origin(view)[0].is_parameter for view in views))


class _Rewrite:
    def __init__(self, finder: Finder, context: Context) -> None:
        self.finder, self.context = finder, context
        self.nodes: list[Node] = []

    def fused(self, weight: _Sum, bias: _Sum | None, bias_of_x: bool) -> list[Node] | None:
        """The nodes that replace the sums; None if they would send more, or round before a reduction."""
        sums = [weight, bias] if bias else [weight]
        totals = [self._total(each.others) for each in sums]
        for term in weight.terms:
            count = len(sums) if term is weight.terms[-1] else 1
            node = self._add_product(term.arranged(), totals[:count], bias_of_x and count == 2)
            totals[:count] = node.results
        for each, total in zip(sums, totals, strict=True):
            wanted = each.node.output
            if total.spec.dtype != wanted.spec.dtype:
                return None
            if any(term.itemsize > wanted.spec.dtype.itemsize for term in each.terms):
                return None
            self._deliver(total, wanted, each.node.name)
        before = sum(term.cost for each in sums for term in each.terms)
        return self.nodes if sum(node.call.cost for node in self.nodes) <= before else None

    def _add_product(self, views: list[View], totals: list[Value], bias_of_x: bool) -> Node:
        x, dout = map(self._viewed, views)
        attrs: dict[str, Any] = {
            "multi_precision": totals[0].spec.dtype != np.result_type(x.spec.dtype, dout.spec.dtype),
            "has_bias": len(totals) == 2,
        }
        op = fused_op
        if bias_of_x or totals[0].spec.ndim > 2:
            op, attrs = _folding_op, attrs | {"rows": x.spec.ndim - views[0].features, "bias_of_x": bias_of_x}

        def make_call(specs: list[TensorSpec]) -> Call:
            return op.make_call((x.stored, dout.stored, *specs, None)[:4], None, attrs)

        call = make_call([total.stored for total in totals])
        if call.cost:
            # The product keeps the layout that it had, and the accumulators come to it.
            whole = [t.spec.with_attr(DistAttr.replicated(t.spec.mesh, t.spec.ndim)) for t in totals]
            totals = [self._moved(*pair) for pair in zip(totals, make_call(whole).ready[2:], strict=False)]
            call = make_call([total.stored for total in totals])
        self.nodes += expand(call, (x, dout, *totals, None)[:4], self.context)
        return self.nodes[-1]

    def _moved(self, value: Value, spec: Any) -> Value:
        if value.spec.attr is spec.attr:
            return value
        self.nodes.append(reshard_node(value, value.stored, spec.attr, fused_op.name, self.context))
        return self.nodes[-1].output

    def _deliver(self, total: Value, wanted: Value, cause: str) -> None:
        """Make the fused result the value that later nodes read."""
        if total.spec is wanted.spec:
            maker = next(node for node in self.nodes if total in node.outputs)
            maker.outputs = tuple(wanted if value is total else value for value in maker.outputs)
        else:
            move = reshard_node(total, total.spec, wanted.spec.attr, cause, self.context)
            self.nodes.append(replace(move, outputs=(wanted,)))

    def _total(self, terms: list[Value]) -> Value:
        return terms[0] if len(terms) == 1 else self._emit("add_n", terms)

    def _viewed(self, view: View) -> Value:
        value, order, _ = self.finder.untransposed(view)
        return value if order == tuple(sorted(order)) else self._emit("transpose", [value], axes=order)

    def _emit(self, name: str, operands: list[Value], **attrs: Any) -> Value:
        self.nodes += op_nodes(OPS[name], operands, self.context, **attrs)
        return self.nodes[-1].output


def _folding_signature(
    x: Shape, dout: Shape, dweight: Shape, dbias: Shape | None, *, rows: int, bias_of_x: bool, **_: Any
) -> Signature:
    lead, left = LETTERS[:rows], LETTERS[rows : len(x)]
    right = LETTERS[len(x) : rows + len(dweight)]
    bias = left if bias_of_x else right
    text = f"{lead}{left},{lead}{right},{left}{right},{bias}->{left}{right},{bias}"
    signature = Signature.parse(text, (x, dout, dweight, dbias))
    if dbias is not None:
        return replace(signature, addends={2: 0, 3: 1})
    outputs, shapes = (signature.outputs[0], None), (signature.shapes[0], None)
    return replace(signature, outputs=outputs, shapes=shapes, linear=((0,), (1,)), addends={2: 0})


def _folding_kernel(
    x: Array, dout: Array, dweight: Array, dbias: Any, *, rows: int, bias_of_x: bool, site: Site, **attrs: Any
) -> tuple[Array, Any]:
    left, right = (b.reshape(math.prod(b.shape[:rows]), math.prod(b.shape[rows:])) for b in (x, dout))
    matrix = dweight.reshape(left.shape[1], right.shape[1])
    total, _ = fused_op.kernel(left, right, matrix, None, site=site, **attrs | {"has_bias": False})
    if dbias is not None:
        dtype = site.outputs[1].dtype
        sums = (left if bias_of_x else right).sum(axis=0, dtype=working_dtype(dtype))
        dbias = (dbias + sums.reshape(dbias.shape)).astype(dtype, copy=False)
    return total.reshape(dweight.shape), dbias


def _folding_dtypes(x: Array, dout: Array, *totals: Any, rows: int, bias_of_x: bool, **attrs: Any) -> Any:
    return fused_op.dtype(*((dout, x) if bias_of_x else (x, dout)), *totals, **attrs)


# The fused op for what its public form cannot say: a weight with more than two axes, such as (width, heads,
# head size), or one stored as (outputs, inputs), whose bias belongs to the first factor.
_folding_op = copy.copy(fused_op)
_folding_op.rule = Rule(fused_op.name, _folding_signature)
_folding_op.kernel, _folding_op.dtype = _folding_kernel, _folding_dtypes
