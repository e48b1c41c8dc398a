"""Looking rows up in a table, which may be split by rows, by columns or both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.backend.dtypes import working_dtype
from shardwise.errors import DTypeError, IndexingError, ShapeError
from shardwise.kernels.reference import rows
from shardwise.kernels.reference.grouping import zeros_like
from shardwise.layout import DistAttr, Shape, TensorSpec
from shardwise.ops.indexing.gather import as_rows
from shardwise.ops.indexing.owners import Owners, delivered, delivery_routing, fetch_routing, fetched
from shardwise.ops.nn.sparse import rows_dtypes, rows_layouts, rows_signature, sparse_gradient, summed_by_id
from shardwise.rules import Signature
from shardwise.runtime.access import alias
from shardwise.runtime.call import Site
from shardwise.runtime.cost import LOOK_UP, Cost, Specs
from shardwise.runtime.dispatch import declare
from shardwise.runtime.operands import all_tensors
from shardwise.runtime.routing import Routing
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
        return _routed_gradient(g, _, ids, table, padding_idx, sparse)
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
    if sparse and weight._spec.gathered is not None:
        # Gathering a fully sharded table would cost all of its rows.
        weight = alias(weight)
        weight._spec = weight._spec.with_attr(weight.dist_attr)
    attrs: dict[str, Any] = {"padding_idx": padding_row(padding_idx, weight), "sparse": sparse}
    mapping = (weight._spec.gathered or weight.dist_attr).dims_mapping
    if weight.ndim == 2 and weight.mesh.count(set(mapping[0]) & set(ids.dist_attr.sharded_dims)) > 1:
        return _routed_embedding(ids, weight, **attrs)
    return _embedding(ids, weight, **attrs)


def padding_row(padding_idx: int | None, weight: DistTensor) -> int | None:
    if padding_idx is None or not weight.ndim:
        return None
    if not -len(weight) <= padding_idx < len(weight):
        raise IndexingError(f"padding_idx {padding_idx} is out of range for a table of {len(weight)} rows")
    return int(padding_idx) % len(weight)


def _looked_up(ids: Shape) -> tuple[Any, Any]:
    """The axes of the ids and of their rows."""
    return tuple(range(len(ids))), (*range(len(ids)), "d")


def _add_rows_signature(ids: Shape, g: Shape, total: Shape | None, *, length: int, **_: Any) -> Signature:
    inputs = (*_looked_up(ids), None if total is None else ("v", "d"))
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


def checked_ids(ids: Array, length: int) -> Array:
    """As int64. Unlike a look-up that stays on its GPU, a routed one must know at once that all are right."""
    rows.check_ids.__wrapped__(ids, length=length, what="id", among="rows of the table")  # type: ignore[attr-defined]
    return ids.astype(np.int64, copy=False)


def _routed_gradient(
    g: DistTensor, _: Any, ids: DistTensor, table: TensorSpec, padding_idx: int | None, sparse: bool
) -> tuple[None, Any]:
    attrs: dict[str, Any] = {
        "layout": table.attr.reduced(),
        "length": table.shape[0],
        "padding_idx": padding_idx,
    }
    return None, sparse_gradient(_sparse_rows(ids, g, **attrs), table) if sparse else _dense_rows(
        ids, g, **attrs
    )


def _routing(ids: TensorSpec, table: TensorSpec, **_: Any) -> Routing:
    found = fetch_routing(table, [ids], (0,))
    return found._replace(inputs=found.inputs[::-1])


@declare(
    "routed_embedding",
    _signature,
    routing=_routing,
    dtype=_dtype,
    gradient=_routed_gradient,
    saves=(0,),
    raises=True,
    cost=LOOK_UP,
)
def _routed_embedding(
    ids: Array, table: Array, *, padding_idx: int | None, sparse: bool, site: Site
) -> Array:
    index, whole = site.inputs
    owners = Owners(whole, (0,))
    found = fetched(
        site.router, owners, table, lambda: [checked_ids(ids, whole.shape[0])], index, site.outputs[0]
    )
    if padding_idx is not None:
        found[ids.reshape(-1) == padding_idx] = 0
    return found.reshape(site.shape)


def _rows_routing(ids: TensorSpec, g: TensorSpec, *, layout: DistAttr, length: int, **_: Any) -> Routing:
    table = TensorSpec((length, g.shape[-1]), layout, g.dtype)
    found = delivery_routing(table, g, [ids], (0,), to_replicas=False)
    return found._replace(inputs=found.inputs[::-1])


def _sparse_routing(*given: TensorSpec, **options: Any) -> Routing:
    found = _rows_routing(*given, **options)
    return found._replace(outputs=rows_layouts(found.outputs[0]))  # type: ignore[arg-type]


def _at_owners(ids: Array, g: Array, length: int, skip: int | None, site: Site) -> tuple[Array, Array, range]:
    """The rows of gradient that this rank owns, their ids counted from its first row, and all of its ids."""
    owners = Owners(TensorSpec((length, site.inputs[1].shape[-1]), site.outputs[0].attr), (0,))
    values, held, (index, picks) = as_rows(g, ids.ndim), owners.run(site.rank), site.inputs
    offsets, values = delivered(
        site.router, owners, values, lambda: [ids.astype(np.int64)], index, picks, np.add
    )
    assert values is not None
    if skip is not None and skip in held:
        kept = offsets != skip - held.start
        offsets, values = offsets[kept], values[kept]
    return values, offsets, held


@declare(
    "routed_embedding_grad",
    lambda ids, g, length, **_: Signature(_looked_up(ids), (("v", "d"),), ((length, g[-1]),)),
    routing=_rows_routing,
    dtype=lambda ids, g, **_: working_dtype(g.dtype),
    cost=_AddRows(),
)
def _dense_rows(ids: Array, g: Array, *, length: int, padding_idx: int | None, site: Site) -> Array:
    values, offsets, _ = _at_owners(ids, g, length, padding_idx, site)
    return rows.add_to_rows(
        zeros_like(g, site.shape, site.outputs[0].dtype), offsets, values, first=0, skip=None
    )


def _sparse_signature(ids: Shape, g: Shape, *, length: int, **_: Any) -> Signature:
    return rows_signature(_looked_up(ids), math.prod(ids), length, g[-1])


@declare(
    "embedding_rows",
    _sparse_signature,
    routing=_sparse_routing,
    ragged=True,
    dtype=lambda ids, g, **_: rows_dtypes(g),
    cost=_AddRows(),
)
def _sparse_rows(ids: Array, g: Array, *, length: int, padding_idx: int | None, site: Site) -> Any:
    return summed_by_id(*_at_owners(ids, g, length, padding_idx, site))
