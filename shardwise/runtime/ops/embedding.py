"""Looking rows up in a table, which may be split by rows, by columns or both."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array
from shardwise.comm.dtypes import working_dtype
from shardwise.errors import DTypeError, IndexingError, ShapeError
from shardwise.layout import Shape, TensorSpec
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import as_tensor, define_op, lift
from shardwise.runtime.kernels import rows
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
) -> tuple[None, Accumulable]:
    attrs = {"length": table.shape[0], "padding_idx": padding_idx}
    # Rows are split as in the table, but for mesh dims that the ids or the gradient have taken since.
    taken = {*ids.dist_attr.sharded_dims, *g.dist_attr.partial}
    layout = table.attr.reduced()
    layout = layout.with_mapping(tuple(d for d in dims if d not in taken) for dims in layout.dims_mapping)

    def add_to(total: DistTensor) -> DistTensor | None:
        call = _add_rows.look_up((ids, g, total), layout, attrs)
        if call.cost or call.output is not total._spec:
            return None
        return _add_rows.consuming((2,), ids, g, total, layout=layout, **attrs)

    return None, Accumulable(lambda: _add_rows(ids, g, None, layout=layout, **attrs), add_to)


@define_op("embedding", _signature, dtype=_dtype, gradient=_gradient, saves=(0,))
def _embedding(ids: Array, table: Array, *, padding_idx: int | None, sparse: bool, site: Site) -> Array:
    rows.check_ids(ids, length=site.inputs[1].shape[0], what="id", among="rows of the table")
    return rows.look_up(table, ids, first=site.input_boxes[1][0].start, skip=padding_idx)


def embedding(ids: Any, weight: Any, *, padding_idx: int | None = None, sparse: bool = False) -> DistTensor:
    """The rows `ids` of `weight`. Row `padding_idx` reads as zeros and gets no gradient."""
    operands = lift((ids, weight), "embedding")
    model = next(operand for operand in operands if isinstance(operand, DistTensor))
    ids, weight = (as_tensor(operand, model) for operand in operands)
    if padding_idx is not None and weight.ndim:
        if not -len(weight) <= padding_idx < len(weight):
            raise IndexingError(
                f"padding_idx {padding_idx} is out of range for a table of {len(weight)} rows"
            )
        padding_idx = int(padding_idx) % len(weight)
    return _embedding(ids, weight, padding_idx=padding_idx, sparse=sparse)


def _add_rows_signature(ids: Shape, g: Shape, total: Shape | None, *, length: int, **_: Any) -> Signature:
    lookups = tuple(range(len(ids)))
    inputs = (lookups, (*lookups, "d"), None if total is None else ("v", "d"))
    return Signature(inputs, (("v", "d"),), ((length, g[-1]),), linear=((1,),), addends={2: 0})


@define_op(
    "embedding_grad",
    _add_rows_signature,
    dtype=lambda ids, g, total, **_: working_dtype(g.dtype) if total is None else np.result_type(g, total),
    overwrites=(2,),
)
def _add_rows(ids: Array, g: Array, total: Any, *, length: int, padding_idx: int | None, site: Site) -> Array:
    dtype = site.outputs[0].dtype
    if total is None:
        total = buffers.empty_like(g, site.shape, dtype)
        total.fill(0)
    return rows.add_to_rows(
        buffers.contiguous(total, dtype), ids, g, first=site.box[0].start, skip=padding_idx
    )
