"""A table's gradient that stores only the rows looked up. Each rank has the rows that it owns."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import working_dtype
from shardwise.kernels.reference.grouping import distinct, zeros_like
from shardwise.kernels.reference.rows import add_to_rows
from shardwise.layout import DistAttr, Shape, TensorSpec
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import declare
from shardwise.runtime.mode import before_change
from shardwise.runtime.routing import Routing, expected_distinct, share
from shardwise.runtime.storage import Storage
from shardwise.runtime.tensor import DistTensor

Rows = tuple[DistTensor, DistTensor]
"""Ragged tensors that are split like the table: rows of gradient, and their ids, none twice on a rank."""

_AXES = (("v", "d"), ("v",))


def rows_signature(inputs: Any, looked_up: int, length: int, width: int) -> Signature:
    """For an op that gives the Rows of so many ids, in a table of that length and width."""
    count = math.ceil(expected_distinct(looked_up, length))
    return Signature(tuple(inputs), _AXES, ((count, width), (count,)))


def rows_layouts(table: DistAttr) -> list[DistAttr]:
    return [table, table.with_mapping(table.dims_mapping[:1])]


def rows_dtypes(values: Array) -> tuple[np.dtype, np.dtype]:
    return working_dtype(values.dtype), np.dtype(np.int64)


def summed_by_id(values: Array, ids: Array, held: range) -> tuple[Array, Array]:
    """The blocks of Rows, from rows whose ids are counted from the start of `held`."""
    ids, places = distinct(ids, len(held))
    totals = zeros_like(values, (len(ids), values.shape[1]), working_dtype(values.dtype))
    return add_to_rows(totals, places, values, first=0, skip=None), ids + held.start


def _merge_signature(*shapes: Shape, length: int) -> Signature:
    return rows_signature(
        _AXES * (len(shapes) // 2), sum(ids[0] for ids in shapes[1::2]), length, shapes[0][1]
    )


def _merge_routing(*given: TensorSpec, layout: Any, length: int) -> Routing:
    attr = given[0].attr
    nbytes = sum(share(spec) * spec.dtype.itemsize for spec in given)
    return Routing([spec.attr for spec in given], rows_layouts(attr.reduced()), tuple(attr.partial), [nbytes])


@declare(
    "merge_rows",
    _merge_signature,
    routing=_merge_routing,
    ragged=True,
    dtype=lambda *inputs, length: rows_dtypes(np.empty(0, np.result_type(*inputs[::2]))),
)
def _merge(*blocks: Array, length: int, site: Site) -> tuple[Array, Array]:
    """Several Rows as one. Where they are partial, the replicas of the table pool theirs."""
    xp = array_module(blocks[0])
    (held,) = site.outputs[1].attr.box((length,), site.rank)
    joined = [some[0] if len(some) == 1 else xp.concatenate(some) for some in (blocks[::2], blocks[1::2])]
    (values, ids), _ = site.router.gather(joined)
    return summed_by_id(values, ids - held.start, held)


@declare(
    "dense_rows",
    lambda values, ids, length, dtype: Signature(_AXES, _AXES[:1], ((length, values[1]),)),
    dtype=lambda *_, length, dtype: dtype,
)
def _dense(values: Array, ids: Array, *, length: int, dtype: np.dtype, site: Site) -> Array:
    block = zeros_like(values, site.shape, dtype)
    block[ids - site.box[0].start] = values
    return block


@declare("scale_rows", "vd,->vd", ragged=True, dtype=lambda values, factor: values.dtype)
def _scale(values: Array, factor: Array) -> Array:
    return values * factor.astype(values.dtype)


class _RowSparse(Storage):
    """Any op may read it: it then builds its block."""

    def __init__(self, lookups: list[Rows]) -> None:
        self.lookups = lookups

    def resolve(self, tensor: DistTensor) -> Any:
        # Not kept: the table's size is paid only while someone looks.
        ids, values = merged(tensor)
        return _dense(values, ids, length=len(tensor), dtype=tensor.dtype)._block


def row_sparse(lookups: list[Rows], spec: TensorSpec) -> DistTensor:
    return DistTensor(_RowSparse(lookups), spec)


def sparse_gradient(rows: Rows, table: TensorSpec) -> DistTensor:
    if rows[0].dist_attr.partial:
        rows = _merge(*rows, length=table.shape[0])
    return row_sparse([rows], table.with_attr(rows[0].dist_attr))


def is_sparse(gradient: Any) -> bool:
    return type(gradient) is DistTensor and type(gradient._block) is _RowSparse


def lookups_of(gradient: DistTensor) -> list[Rows]:
    return gradient._block.lookups


def merged(gradient: DistTensor) -> tuple[DistTensor, DistTensor]:
    """A sparse gradient's ids, none twice, and their rows."""
    lookups = lookups_of(gradient)
    if len(lookups) > 1:
        rows = _merge(*(tensor for lookup in lookups for tensor in lookup), length=len(gradient))
        before_change(gradient)
        gradient._block = _RowSparse([rows])
    return lookups_of(gradient)[0][::-1]


def scaled(gradient: DistTensor, factor: DistTensor) -> DistTensor:
    ids, values = merged(gradient)
    return row_sparse([(_scale(values, factor), ids)], gradient._spec)
