"""Looking rows up in a table, which may be split by rows, by columns or both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import working_dtype
from shardwise.errors import DTypeError, IndexingError, ShapeError
from shardwise.kernels.reference import rows
from shardwise.layout import DistAttr, Shape, TensorSpec
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.rules import Signature
from shardwise.runtime.access import alias
from shardwise.runtime.call import Site
from shardwise.runtime.cost import Cost, Specs
from shardwise.runtime.dispatch import declare
from shardwise.runtime.mode import before_change
from shardwise.runtime.moves import moved
from shardwise.runtime.operands import all_tensors
from shardwise.runtime.storage import Storage
from shardwise.runtime.tape import Accumulable
from shardwise.runtime.tensor import DistTensor


def _signature(
    ids: Shape, table: Shape, *, padding_idx: int | None = None, sparse: bool = False
) -> Signature:
    if len(table) != 2:
        raise ShapeError(f"the table needs shape (rows, width), but has {table}; the ids come first")
    return Signature.parse("...,vd->...d", (ids, table), linear=((1,),))


def _dtype(ids: Array, table: Array, **_: Any) -> np.dtype:
    if ids.dtype.kind not in "iu":
        raise DTypeError(f"embedding: ids must be integers, not {ids.dtype}")
    return table.dtype


def _gradient(
    g: DistTensor, _: Any, ids: DistTensor, table: TensorSpec, padding_idx: int | None, sparse: bool
) -> tuple[None, Any]:
    if sparse:
        return None, lambda: _sparse_gradient(ids, g, table, padding_idx)
    attrs: dict[str, Any] = {"length": table.shape[0], "padding_idx": padding_idx}
    # Rows are split as in the table, but for mesh dims that the ids or the gradient have taken since.
    taken = {*ids.dist_attr.sharded_dims, *g.dist_attr.partial}
    layout = table.attr.reduced()
    layout = layout.with_mapping(tuple(d for d in dims if d not in taken) for dims in layout.dims_mapping)

    def add_to(total: DistTensor) -> DistTensor | None:
        call = _add_rows.look_up((ids, g, total), layout, attrs)
        if call.cost or call.output is not total._spec:
            return None
        return _add_rows(ids, g, total, layout=layout, donate=(2,), **attrs)

    return None, Accumulable(lambda: _add_rows(ids, g, None, layout=layout, **attrs), add_to)


class _LookUp(Cost):
    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape], signature: Signature) -> int:
        return math.prod(outputs[0])

    def touched(self, inputs: Specs, outputs: Specs) -> Specs:
        return inputs[0], outputs[0]


@declare("embedding", _signature, dtype=_dtype, gradient=_gradient, saves=(0,), raises=True, cost=_LookUp())
def _embedding(ids: Array, table: Array, *, padding_idx: int | None, sparse: bool, site: Site) -> Array:
    rows.check_ids(ids, length=site.inputs[1].shape[0], what="id", among="rows of the table")
    return rows.look_up(table, ids, first=site.input_boxes[1][0].start, skip=padding_idx)


def embedding(ids: Any, weight: Any, *, padding_idx: int | None = None, sparse: bool = False) -> DistTensor:
    """The rows `ids` of `weight`. Row `padding_idx` reads as zeros and gets no gradient.

    With `sparse`, the gradient, its reduction and an optimizer's update touch only the rows looked up.
    """
    ids, weight = all_tensors((ids, weight), "embedding")
    if padding_idx is not None and weight.ndim:
        if not -len(weight) <= padding_idx < len(weight):
            raise IndexingError(
                f"padding_idx {padding_idx} is out of range for a table of {len(weight)} rows"
            )
        padding_idx = int(padding_idx) % len(weight)
    if sparse and weight._spec.gathered is not None:
        # Gathering a fully sharded table would cost all of its rows.
        weight = alias(weight)
        weight._spec = weight._spec.with_attr(weight.dist_attr)
    return _embedding(ids, weight, padding_idx=padding_idx, sparse=sparse)


def _add_rows_signature(ids: Shape, g: Shape, total: Shape | None, *, length: int, **_: Any) -> Signature:
    lookups = tuple(range(len(ids)))
    inputs = (lookups, (*lookups, "d"), None if total is None else ("v", "d"))
    return Signature(inputs, (("v", "d"),), ((length, g[-1]),), linear=((1,),), addends={2: 0})


class _AddRows(Cost):
    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape], signature: Signature) -> int:
        return math.prod(inputs[1])


@declare(
    "embedding_grad",
    _add_rows_signature,
    dtype=lambda ids, g, total, **_: working_dtype(g.dtype) if total is None else np.result_type(g, total),
    overwrites=(2,),
    cost=_AddRows(),
)
def _add_rows(ids: Array, g: Array, total: Any, *, length: int, padding_idx: int | None, site: Site) -> Array:
    dtype = site.outputs[0].dtype
    if total is None:
        total = buffers.empty_like(g, site.shape, dtype)
        total.fill(0)
    return rows.add_to_rows(
        buffers.contiguous(total, dtype), ids, g, first=site.box[0].start, skip=padding_idx
    )


def _merge_signature(*shapes: Shape, **_: Any) -> Signature:
    inputs = tuple(
        (None,) * len(shape) if index % 2 == 0 else (*(None,) * (len(shape) - 1), "d")
        for index, shape in enumerate(shapes)
    )
    count = sum(map(math.prod, shapes[::2]))
    return Signature(inputs, ((None, "d"), (None,)), ((count, shapes[1][-1]), (count,)))


@declare(
    "merge_rows",
    _merge_signature,
    dtype=lambda *inputs, **_: (working_dtype(np.result_type(*inputs[1::2])), np.dtype(np.int64)),
)
def _merge_rows(*blocks: Array, skipped: tuple[int | None, ...], site: Site) -> tuple[Array, Array]:
    """From (ids, rows, ids, rows, ...) to each id's total and the ids. Spare places have id -1 and zeros."""
    xp = array_module(blocks[0])
    listed = [ids.reshape(-1).astype(np.int64) for ids in blocks[::2]]
    listed = [
        ids if skip is None else xp.where(ids == skip, -1, ids)
        for ids, skip in zip(listed, skipped, strict=True)
    ]
    unique = xp.unique(xp.concatenate(listed))
    totals = buffers.empty_like(blocks[1], site.shape, site.outputs[0].dtype)
    totals.fill(0)
    for ids, values in zip(listed, blocks[1::2], strict=True):
        rows.add_to_rows(
            totals, xp.where(ids < 0, -1, xp.searchsorted(unique, ids)), values, first=0, skip=None
        )
    merged = xp.full(len(totals), -1, np.int64)
    merged[: len(unique)] = unique
    return totals, merged


Lookup = tuple[DistTensor, DistTensor, int | None]
"""Ids, a row of gradient for each, and the id that gets none (-1 once merged)."""


class _RowSparse(Storage):
    """A table's gradient that stores only the rows looked up. Any op may read it: it then builds its block.

    Every rank has all ids, and the columns of their rows that it holds of the table.
    """

    def __init__(self, lookups: list[Lookup]) -> None:
        self.lookups = lookups

    def resolve(self, tensor: DistTensor) -> Any:
        # Not kept: the table's size is paid only while someone looks.
        attrs: dict[str, Any] = {"length": tensor.shape[0], "padding_idx": None}
        return astype(_add_rows(*merged(tensor), None, layout=tensor.dist_attr, **attrs), tensor.dtype)._block


def row_sparse(lookups: list[Lookup], spec: TensorSpec) -> DistTensor:
    return DistTensor(_RowSparse(lookups), spec)


def is_sparse(gradient: Any) -> bool:
    return type(gradient) is DistTensor and type(gradient._block) is _RowSparse


def lookups_of(gradient: DistTensor) -> list[Lookup]:
    return gradient._block.lookups


def merged(gradient: DistTensor) -> tuple[DistTensor, DistTensor]:
    """A sparse gradient's ids, none twice, and their rows. Spare places have id -1 and a row of zeros."""
    lookups = lookups_of(gradient)
    if len(lookups) > 1 or lookups[0][2] != -1:
        operands = [tensor for lookup in lookups for tensor in lookup[:2]]
        values, ids = _merge_rows(*operands, skipped=tuple(lookup[2] for lookup in lookups))
        before_change(gradient)
        gradient._block = _RowSparse([(ids, values, -1)])
    return lookups_of(gradient)[0][:2]


def _sparse_gradient(ids: DistTensor, g: DistTensor, table: TensorSpec, skip: int | None) -> DistTensor:
    attr = table.attr.reduced()
    ids = moved(ids, DistAttr.replicated(attr.mesh, ids.ndim), "backward")
    g = moved(g, attr.with_mapping((*((),) * ids.ndim, attr.dims_mapping[1])), "backward")
    return row_sparse([(ids, g, skip)], table.with_attr(attr))
