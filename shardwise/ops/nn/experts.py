"""Sending each token to the ranks that hold its experts, and the weighted sum of their outputs back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import working_dtype
from shardwise.comm.routing import COUNT_BYTES, lengths_of, spans_of
from shardwise.kernels.reference.activations import gelu, gelu_gradient
from shardwise.kernels.reference.grouping import picked, zeros_like
from shardwise.kernels.reference.rows import add_to_rows
from shardwise.layout import DistAttr, Shape, TensorSpec
from shardwise.ops.indexing.gather import as_rows
from shardwise.ops.indexing.owners import key_dtype
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.cost import Cost
from shardwise.runtime.dispatch import declare
from shardwise.runtime.routing import Routing, expected_distinct, share, without


@dataclass(frozen=True)
class _Journey:
    """Where a rank's tokens went and what its experts saw, kept for the gradient."""

    tokens: Array
    """Those that it sent, once to each rank that has any of their experts."""
    spans: list[slice]
    rows: Array
    """Those that it received."""
    gates: Array
    counts: list[int]
    visits: list[tuple[Array, Array, Array]]
    """For each of its experts: which rows chose it, as which of their choices, and the input of gelu."""


def _signature(x: Shape, choices: Shape, gates: Shape, up: Shape, down: Shape) -> Signature:
    tokens = (*range(len(x) - 1), None)
    inputs = (tokens, tokens, tokens, ("e", None, "h"), ("e", "h", None))
    return Signature(inputs, (tokens, tokens), (x, choices))


def _routing(
    x: TensorSpec, choices: TensorSpec, gates: TensorSpec, up: TensorSpec, down: Any, *, layout: Any = None
) -> Routing:
    """Over mesh dims that split experts or hidden layers but not tokens, the result is partial."""
    owning, _, hidden = (up.gathered or up.attr).dims_mapping
    tokens = DistAttr.of(x.mesh, (*x.attr.dims_mapping[:-1], ()))
    (hidden,) = without([hidden], tokens.sharded_dims)
    dims = tuple(dim for dim in owning if dim in tokens.sharded_dims)
    weights = [DistAttr.of(x.mesh, (owning, (), hidden)), DistAttr.of(x.mesh, (owning, hidden, ()))]
    result = tokens.with_partial({*owning, *hidden} - set(dims))
    owners, k = x.mesh.count(owning), choices.shape[-1]
    rows = share(x, tokens, range(x.ndim - 1)) * expected_distinct(k, owners) / owners
    row = x.shape[-1] * x.dtype.itemsize
    label = k * (key_dtype(up.shape[0]).itemsize + gates.dtype.itemsize)
    return Routing(
        [tokens] * 3 + weights, [result, tokens], dims, [rows * (row + label) + COUNT_BYTES, rows * row]
    )


@dataclass(frozen=True)
class _Products(Cost):
    count: int = 2

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape], signature: Signature) -> int:
        return 2 * self.count * math.prod(inputs[1]) * math.prod(inputs[3][1:])


def _gradient(g: Any, out: Any, x: Any, choices: Any, gates: Any, up: Any, down: Any) -> tuple[Any, ...]:
    by_x, by_gates, by_up, by_down = _backward(g[0], out[1], gates, up, down, tokens=out[1].dist_attr)
    return by_x, None, by_gates, by_up, by_down


def _returned(rows: list[Array], way: _Journey, site: Site) -> list[Array]:
    """From rows for the tokens that arrived, their sums at the tokens' own ranks."""
    count = math.prod(site.shape[:-1])
    rows, _ = site.router.send(rows, spans_of(way.counts), lengths_of(way.spans))
    totals = [zeros_like(some, (count, some.shape[1]), working_dtype(some.dtype)) for some in rows]
    for total, some in zip(totals, rows, strict=True):
        add_to_rows(total, way.tokens, some, first=0, skip=None)
    shapes = [(*site.shape[:-1], some.shape[1]) for some in rows]
    return [
        t.astype(some.dtype, copy=False).reshape(s) for t, some, s in zip(totals, rows, shapes, strict=True)
    ]


@declare(
    "experts",
    _signature,
    routing=_routing,
    ragged=True,
    dtype=lambda x, choices, gates, up, down: (np.result_type(x, up, down), np.dtype(np.int64)),
    gradient=_gradient,
    saves=(2, 3, 4, "out"),
    cost=_Products(),
)
def through_experts(x: Array, choices: Array, gates: Array, up: Array, down: Array, *, site: Site) -> Any:
    """The sum over a token's choices of gate * gelu(x @ up[choice]) @ down[choice], and the _Journey."""
    xp, router, experts, dtype = array_module(x), site.router, site.inputs[3], site.outputs[0].dtype
    x, choices, gates = (as_rows(block, block.ndim - 1) for block in (x, choices, gates))
    held = [experts.box(peer)[0] for peer in router.group]
    wanted = [xp.flatnonzero(((choices >= run.start) & (choices < run.stop)).any(axis=1)) for run in held]
    tokens, spans = xp.concatenate(wanted), spans_of(list(map(len, wanted)))
    sent = [picked(block, (tokens,)) for block in (x, choices.astype(key_dtype(experts.shape[0])), gates)]
    (rows, choices, gates), counts = router.send(sent, spans)

    wide, visits = working_dtype(dtype), []
    rows, gates = rows.astype(wide, copy=False), gates.astype(wide, copy=False)
    total = zeros_like(rows, rows.shape)
    for number, expert in enumerate(held[router.index]):
        mine, slots = xp.nonzero(choices == expert)
        before = picked(rows, (mine,)) @ up[number].astype(wide, copy=False)
        output = gelu(before, approximate=False) @ down[number].astype(wide, copy=False)
        output *= gates[mine, slots][:, None]
        add_to_rows(total, mine, output, first=0, skip=None)
        visits.append((mine, slots, before))
    way = _Journey(tokens, spans, rows, gates, counts, visits)
    return _returned([total.astype(dtype, copy=False)], way, site)[0], way


def _backward_signature(
    g: Shape, journey: Shape, gates: Shape, up: Shape, down: Shape, tokens: Any
) -> Signature:
    inputs = _signature(g, journey, gates, up, down).inputs
    return Signature(inputs, inputs[1:], (g, gates, up, down))


def _backward_routing(g: TensorSpec, *rest: TensorSpec, layout: Any, tokens: DistAttr) -> Routing:
    inputs, (result, _), dims, expected, _ = _routing(g.with_attr(tokens), *rest)
    spare = set(tokens.sharded_dims) - set(dims)
    weights = [attr.with_partial(spare) for attr in inputs[3:] if attr]
    return Routing(inputs, [result, result, *weights], dims, expected[::-1])


@declare(
    "experts_grad",
    _backward_signature,
    routing=_backward_routing,
    dtype=lambda g, journey, gates, *_, tokens: (g.dtype, gates.dtype, *[working_dtype(g.dtype)] * 2),
    cost=_Products(count=4),
)
def _backward(
    g: Array, way: _Journey, gates: Array, up: Array, down: Array, *, tokens: Any, site: Site
) -> Any:
    dtype, wide = g.dtype, way.rows.dtype
    (g,), _ = site.router.send([picked(as_rows(g, g.ndim - 1), (way.tokens,))], way.spans, way.counts)
    g = g.astype(wide, copy=False)
    by_rows, by_gates, by_up, by_down = (
        zeros_like(g, block.shape) for block in (way.rows, way.gates, up, down)
    )
    for number, (mine, slots, before) in enumerate(way.visits):
        gate, given, hidden = (
            way.gates[mine, slots][:, None],
            picked(g, (mine,)),
            gelu(before, approximate=False),
        )
        by_hidden = given @ down[number].astype(wide, copy=False).T
        by_gates[mine, slots] = (by_hidden * hidden).sum(axis=1)
        by_down[number] = (hidden * gate).T @ given
        by_before = gelu_gradient(before, by_hidden * gate, approximate=False)
        by_up[number] = picked(way.rows, (mine,)).T @ by_before
        add_to_rows(by_rows, mine, by_before @ up[number].astype(wide, copy=False).T, first=0, skip=None)
    returned = _returned(
        [by_rows.astype(dtype, copy=False), by_gates.astype(gates.dtype, copy=False)], way, site
    )
    return *returned, by_up, by_down
