"""Sums of a table's rows over bags of ids. The owners of the rows do the summing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module, to_device
from shardwise.backend.dtypes import is_float, working_dtype
from shardwise.comm.routing import COUNT_BYTES, lengths_of, spans_of
from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.kernels.reference.grouping import (
    add_picked,
    distinct,
    picked,
    picked_dots,
    run_starts,
    stable_order,
    zeros_like,
)
from shardwise.kernels.reference.rows import add_to_rows
from shardwise.layout import DistAttr, Shape, TensorSpec
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.indexing.owners import key_dtype, offsets_of, truncated
from shardwise.ops.nn.embedding import checked_ids, padding_row
from shardwise.ops.nn.sparse import rows_dtypes, rows_layouts, rows_signature, sparse_gradient
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.cost import Cost, Specs
from shardwise.runtime.dispatch import declare
from shardwise.runtime.operands import all_tensors
from shardwise.runtime.routing import Routing, expected_distinct, share, without
from shardwise.runtime.tensor import DistTensor


@dataclass(frozen=True)
class _Journey:
    """Where a rank's ids went, kept for the gradient. A segment is the ids of one bag that have one owner."""

    order: Array
    """The positions of the ids that it sent."""
    id_counts: list[int]
    bags: Array
    """The bag of each segment that it sent."""
    segment_spans: list[slice]
    rows: Array
    """The ids that it received, counted from its first row."""
    row_counts: list[int]
    weights: Array | None
    segments: Array
    """The segment of each."""
    segment_counts: list[int]


def _signature(ids: Shape, table: Shape, weights: Shape | None, **_: Any) -> Signature:
    if len(ids) != 2 or len(table) != 2:
        raise ShapeError(
            f"ids have shape (bags, length) and the table (rows, width), but they have {ids} and {table}"
        )
    if weights not in (None, ids):
        raise ShapeError(f"there is one weight for each id, but their shapes are {weights} and {ids}")
    bags = ("b", None)
    return Signature((bags, ("v", "d"), weights and bags), (("b", "d"), bags), ((ids[0], table[1]), ids))


def _sum_bytes(ids: TensorSpec, sums: DistAttr, table: TensorSpec) -> float:
    """Of the sums that one owner has for one rank."""
    owners = table.attr.part_count(0)
    segments = share(ids, sums, [0]) * expected_distinct(ids.shape[1], owners) / owners
    return segments * share(table, axes=[1]) * table.dtype.itemsize


def _routing(
    ids: TensorSpec, table: TensorSpec, weights: Any, *, layout: Any, sparse: bool, **_: Any
) -> Routing:
    """Over mesh dims that split the rows but not the bags, the result is a partial sum."""
    table = table.with_attr((table.attr if sparse else table.gathered or table.attr).reduced())
    owning, columns = table.attr.dims_mapping
    (bags,) = without([ids.attr.sharded_dims], columns)
    by_bag, dims = DistAttr.of(ids.mesh, (bags, ())), tuple(dim for dim in owning if dim in bags)
    sums = DistAttr.of(ids.mesh, (bags, columns)).with_partial(set(owning) - set(bags))
    each = key_dtype(2 * share(table, axes=[0])).itemsize + (weights.dtype.itemsize if weights else 0)
    sent = share(ids, by_bag) / table.attr.part_count(0) * each + COUNT_BYTES
    inputs = [by_bag, table.attr, weights and by_bag]
    return Routing(inputs, [sums, by_bag], dims, [sent, _sum_bytes(ids, sums, table)])


def _dtypes(ids: Array, table: Array, weights: Any, **_: Any) -> tuple[np.dtype, np.dtype]:
    if ids.dtype.kind not in "iu":
        raise DTypeError(f"embedding_bag: ids must be integers, not {ids.dtype}")
    if not is_float(table.dtype):
        raise DTypeError(f"embedding_bag: the table must hold real floats, not {table.dtype}")
    return table.dtype, np.dtype(np.int64)


def _gradient(
    g: Any, out: Any, _: Any, table: DistTensor, weights: Any, padding_idx: Any, sparse: bool
) -> Any:
    spec = table._spec if sparse else table._spec.with_attr(table._spec.gathered or table.dist_attr)

    def for_table() -> DistTensor:
        if sparse:
            return sparse_gradient(_sparse_rows(g[0], out[1], layout=spec.attr, length=len(table)), spec)
        return _dense_rows(g[0], out[1], layout=spec.attr, length=len(table))

    return None, for_table, lambda: _weights_gradient(g[0], out[1], table, split=spec.attr)


class _Sums(Cost):
    """The second operand, or else the first, has the shape of the ids."""

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape], signature: Signature) -> int:
        ids, sums = (outputs[1], outputs[0]) if signature.outputs[0] == ("b", "d") else (inputs[1], inputs[0])
        return math.prod(ids) * sums[1]

    def touched(self, inputs: Specs, outputs: Specs) -> Specs:
        return inputs[0], outputs[0]


def _sent_to_owners(ids: Array, weights: Any, skip: int | None, site: Site) -> _Journey:
    xp, router, table = array_module(ids), site.router, site.inputs[1]
    length, owning = table.shape[0], table.attr.dims_mapping[0]
    with router.checking():
        keys = checked_ids(ids, length).reshape(-1)
    # Ids whose owner is in another group go last, and nowhere.
    peer_of = np.full(table.attr.part_count(0), router.size, key_dtype(router.size + 1))
    peer_of[[table.mesh.index(peer, owning) for peer in router.group]] = range(router.size)
    peers = xp.asarray(peer_of).take(keys * len(peer_of) // max(length, 1))
    if skip is not None:
        peers = xp.where(keys == skip, peers.dtype.type(router.size), peers)
    order = stable_order(peers, router.size + 1)
    peers = peers.take(order)
    ends = xp.searchsorted(peers, xp.arange(router.size + 1).astype(peers.dtype))
    spans = _spans(ends)
    order = order[: spans[-1].stop]
    bags = order // max(ids.shape[1], 1)
    starts = run_starts(bags, peers[: len(order)])
    firsts = xp.flatnonzero(starts)

    # An id's lowest bit says that a segment starts with it.
    codes = truncated(keys.take(order) * 2 + starts, 2 * share(table, axes=[0]))
    (codes, weights), counts = router.send(
        [codes, None if weights is None else weights.reshape(-1)[order]], spans
    )
    codes = offsets_of(codes, 2 * site.input_boxes[1][0].start)
    begins = codes & 1
    arrived = xp.searchsorted(xp.flatnonzero(begins), xp.asarray(np.cumsum([0, *counts])))
    return _Journey(
        order=order,
        id_counts=lengths_of(spans),
        bags=bags[firsts],
        segment_spans=_spans(xp.searchsorted(firsts, ends)),
        rows=codes >> 1,
        row_counts=counts,
        weights=weights,
        segments=begins.cumsum() - 1,
        segment_counts=lengths_of(_spans(arrived)),
    )


def _spans(ends: Array) -> list[slice]:
    found = to_device(ends, "cpu").tolist()
    return list(map(slice, found, found[1:]))


@declare(
    "embedding_bag",
    _signature,
    routing=_routing,
    ragged=True,
    dtype=_dtypes,
    gradient=_gradient,
    saves=(1, "out"),
    cost=_Sums(),
)
def _bag_sums(ids: Array, table: Array, weights: Any, *, padding_idx: Any, sparse: bool, site: Site) -> Any:
    """The sums, and in the place of a second block the _Journey."""
    way, wide = _sent_to_owners(ids, weights, padding_idx, site), working_dtype(table.dtype)
    sums = zeros_like(table, (sum(way.segment_counts), table.shape[1]), wide)
    sums = add_picked(sums, way.segments, table, way.rows, way.weights).astype(table.dtype, copy=False)
    (sums,), _ = site.router.send([sums], spans_of(way.segment_counts), lengths_of(way.segment_spans))
    total = add_to_rows(zeros_like(table, site.shape, wide), way.bags, sums, first=0, skip=None)
    return total.astype(table.dtype, copy=False), way


def _backward_routing(g: TensorSpec, journey: TensorSpec, table: TensorSpec) -> Routing:
    """The outputs are the Rows of the table."""
    (bags, _), (owning, columns) = journey.attr.dims_mapping, table.attr.dims_mapping
    sums, dims = DistAttr.of(g.mesh, (bags, columns)), tuple(dim for dim in owning if dim in bags)
    outputs = rows_layouts(table.attr.with_partial(set(bags) - set(owning)))
    return Routing([sums, journey.attr], outputs, dims, [_sum_bytes(journey, sums, table)])


def _rows_routing(g: TensorSpec, journey: TensorSpec, *, layout: DistAttr, length: int) -> Routing:
    return _backward_routing(g, journey, TensorSpec((length, g.shape[1]), layout.reduced(), g.dtype))


def _dense_routing(*given: TensorSpec, **options: Any) -> Routing:
    found = _rows_routing(*given, **options)
    return found._replace(outputs=found.outputs[:1])


def _weights_routing(
    g: TensorSpec, journey: TensorSpec, table: TensorSpec, *, layout: Any, split: DistAttr
) -> Routing:
    inputs, _, dims, expected, _ = _backward_routing(g, journey, table.with_attr(split.reduced()))
    dots = journey.attr.with_partial(set(split.sharded_dims) - set(dims))
    returned = share(journey) / split.part_count(0) * working_dtype(g.dtype).itemsize
    return Routing([*inputs, split.reduced()], [dots], dims, [*expected, returned])


def _at_owners(g: Array, way: _Journey, site: Site) -> Array:
    """The gradient of each segment that this rank summed."""
    return site.router.send([picked(g, (way.bags,))], way.segment_spans, way.segment_counts)[0][0]


_GIVEN = (("b", "d"), ("b", None))


@declare(
    "embedding_bag_grad",
    lambda g, journey, length: Signature(_GIVEN, (("v", "d"),), ((length, g[1]),)),
    routing=_dense_routing,
    dtype=lambda g, *_, **__: working_dtype(g.dtype),
    cost=_Sums(),
)
def _dense_rows(g: Array, way: _Journey, *, length: int, site: Site) -> Array:
    total = zeros_like(g, site.shape, site.outputs[0].dtype)
    return add_picked(total, way.rows, _at_owners(g, way, site), way.segments, way.weights)


@declare(
    "embedding_bag_rows",
    lambda g, journey, length: rows_signature(_GIVEN, math.prod(journey), length, g[1]),
    routing=_rows_routing,
    ragged=True,
    dtype=lambda g, *_, **__: rows_dtypes(g),
    cost=_Sums(),
)
def _sparse_rows(g: Array, way: _Journey, *, length: int, site: Site) -> tuple[Array, Array]:
    (held,) = site.outputs[1].attr.box((length,), site.rank)
    ids, places = distinct(way.rows, len(held))
    totals = zeros_like(g, (len(ids), g.shape[1]), site.outputs[0].dtype)
    return add_picked(totals, places, _at_owners(g, way, site), way.segments, way.weights), ids + held.start


@declare(
    "embedding_bag_weights_grad",
    lambda g, journey, table, split: Signature((*_GIVEN, ("v", "d")), _GIVEN[1:], (journey,)),
    routing=_weights_routing,
    dtype=lambda g, *_, **__: working_dtype(g.dtype),
    cost=_Sums(),
)
def _weights_gradient(g: Array, way: _Journey, table: Array, *, split: DistAttr, site: Site) -> Array:
    dots = picked_dots(table, way.rows, _at_owners(g, way, site), way.segments, site.outputs[0].dtype)
    (dots,), _ = site.router.send([dots], spans_of(way.row_counts), way.id_counts)
    total = zeros_like(dots, (math.prod(site.shape),))
    total[way.order] = dots
    return total.reshape(site.shape)


def embedding_bag(
    ids: Any,
    weight: Any,
    mode: str = "sum",
    weights: Any = None,
    padding_idx: int | None = None,
    sparse: bool = False,
) -> DistTensor:
    """For each row of `ids`, the sum or mean of those rows of `weight`, each times its entry of `weights`.

    The id `padding_idx` fills up short bags: it adds nothing, and a mean does not count it.
    """
    if mode not in ("sum", "mean"):
        raise ArgumentError(f"embedding_bag: mode is 'sum' or 'mean', not {mode!r}")
    ids, weight, weights = all_tensors((ids, weight, weights), "embedding_bag", optional=1)
    if weights is not None and weights.dtype.kind == "c":
        raise DTypeError(f"embedding_bag: weights must be real, not {weights.dtype}")
    skip, wide = padding_row(padding_idx, weight), working_dtype(weight.dtype)
    weights = weights if weights is None or weights.dtype == wide else astype(weights, wide)
    sums = _bag_sums(ids, weight, weights, padding_idx=skip, sparse=bool(sparse))[0]
    if mode == "sum":
        return sums
    if skip is None:
        return astype(sums / wide.type(max(ids.shape[1], 1)), weight.dtype)
    counts = np.maximum((ids != skip).sum(axis=1, keepdims=True), 1)
    return astype(sums / astype(counts, wide), weight.dtype)
