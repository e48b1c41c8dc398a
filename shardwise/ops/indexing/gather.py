"""Reading at integer arrays of indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.errors import IndexingError, ShapeError
from shardwise.kernels.reference import gather as kernels
from shardwise.kernels.reference.grouping import zeros_like
from shardwise.layout import DistAttr, Shape, TensorSpec, normalize_axis, resized
from shardwise.ops.creation import arange
from shardwise.ops.indexing.owners import (
    Checked,
    Owners,
    delivered,
    delivery_routing,
    fetch_routing,
    fetched,
    split_dims,
)
from shardwise.ops.shape.axes import broadcast_to, moveaxis, ravel, reshape, tensors_of
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.cost import LOOK_UP
from shardwise.runtime.dispatch import declare
from shardwise.runtime.mode import mode
from shardwise.runtime.op import like_first
from shardwise.runtime.registry import implements
from shardwise.runtime.routing import Routing
from shardwise.runtime.tensor import DistTensor

# With indices that all the owners know, a smaller result is a partial sum, which costs no exchange.
SPLIT_FROM_BYTES = 1024**2

# In these ops the index tensors have one shape, and address the axes `axes` of x. The picked values have
# the index's axes, then x's other axes. With `aligned`, as in take_along_axis, those are the same axes.


def factors(x: Shape, index: Shape, axes: tuple[int, ...], aligned: bool) -> tuple[Any, Any, Any, Shape]:
    """The axes of x, of an index and of the picked values; and the shape of those."""
    own = tuple(range(len(x)))
    if aligned:
        picks = tuple("pick" if axis in axes else axis for axis in own)
        return own, picks, picks, index
    picks = tuple(f"pick{axis}" for axis in range(len(index)))
    rest = tuple(axis for axis in own if axis not in axes)
    return own, picks, picks + rest, index + tuple(x[axis] for axis in rest)


def _gather_signature(x: Shape, *indices: Shape, axes: tuple[int, ...], aligned: bool = False) -> Signature:
    own, picks, values, shape = factors(x, indices[0], axes, aligned)
    return Signature((own, *[picks] * len(indices)), (values,), (shape,), linear=((0,),))


def _gather_gradient(g: DistTensor, _: Any, x: Any, *indices: DistTensor, **attrs: Any) -> list[Any]:
    taken = {*indices[0].dist_attr.sharded_dims, *g.dist_attr.partial}
    layout = x.attr.reduced().with_mapping(
        tuple(d for d in dims if d not in taken) for dims in x.attr.dims_mapping
    )
    return [_scatter_add(g, *indices, layout=layout, shape=x.shape, **attrs), *[None] * len(indices)]


@declare(
    "gather", _gather_signature, dtype=like_first, gradient=_gather_gradient, saves=range(1, 65), raises=True
)
def _gather(x: Array, *indices: Array, axes: tuple[int, ...], aligned: bool, site: Site) -> Array:
    where = kernels.Picks(indices, axes, aligned, site.inputs[0].shape, site.input_boxes[0])
    return where.read(x, site.shape)


def _scatter_add_signature(
    values: Shape, *indices: Shape, shape: Shape, axes: tuple[int, ...], aligned: bool = False
) -> Signature:
    own, picks, picked, _ = factors(shape, indices[0], axes, aligned)
    return Signature((picked, *[picks] * len(indices)), (own,), (shape,), linear=((0,),))


@declare("gather_grad", _scatter_add_signature, dtype=like_first)
def _scatter_add(
    values: Array, *indices: Array, shape: Shape, axes: tuple[int, ...], aligned: bool, site: Site
) -> Array:
    total = buffers.empty_like(values, site.shape)
    total.fill(0)
    return kernels.Picks(indices, axes, aligned, shape, site.box).write(total, values, np.add)


def checker(indices: Sequence[Array], axes: tuple[int, ...], shape: Shape) -> Checked:
    return lambda: [kernels.in_range(i, axis, shape[axis]) for i, axis in zip(indices, axes, strict=True)]


def as_rows(values: Array, index_ndim: int) -> Array:
    """With one axis in place of the index's."""
    return values.reshape(math.prod(values.shape[:index_ndim]), *values.shape[index_ndim:])


def _routed_gradient(g: DistTensor, _: Any, x: Any, *indices: DistTensor, axes: tuple[int, ...]) -> list[Any]:
    return [_routed_sum(g, *indices, layout=x.attr, shape=x.shape, axes=axes), *[None] * len(indices)]


@declare(
    "routed_gather",
    _gather_signature,
    routing=lambda x, *indices, layout, axes: fetch_routing(x, indices, axes),
    dtype=like_first,
    gradient=_routed_gradient,
    saves=range(1, 65),
    raises=True,
    cost=LOOK_UP,
)
def _routed_gather(x: Array, *indices: Array, axes: tuple[int, ...], site: Site) -> Array:
    whole, index = site.inputs[:2]
    checked = checker(indices, axes, whole.shape)
    return fetched(site.router, site.once(_owners, axes), x, checked, index, site.outputs[0]).reshape(
        site.shape
    )


def _owners(site: Site, axes: tuple[int, ...]) -> Owners:
    return Owners(site.inputs[0], axes)


def _sum_routing(
    values: TensorSpec, *indices: TensorSpec, layout: DistAttr, shape: Shape, axes: Any
) -> Routing:
    return delivery_routing(TensorSpec(shape, layout, values.dtype), values, indices, axes, to_replicas=False)


@declare("routed_gather_grad", _scatter_add_signature, routing=_sum_routing, dtype=like_first)
def _routed_sum(values: Array, *indices: Array, shape: Shape, axes: tuple[int, ...], site: Site) -> Array:
    (picks, index), owners = site.inputs[:2], Owners(site.outputs[0], axes)
    rows, checked = as_rows(values, index.ndim), checker(indices, axes, shape)
    offsets, rows = delivered(site.router, owners, rows, checked, index, picks, np.add)
    total = zeros_like(values, site.shape)
    kernels.apply_at(kernels.indexed_first(total, axes), owners.places(offsets), rows, np.add)
    return total


def gather(
    x: DistTensor, indices: Sequence[DistTensor], axes: tuple[int, ...], aligned: bool = False
) -> DistTensor:
    owning = split_dims(x._spec.gathered or x.dist_attr, axes)[0]
    if x.mesh.count(owning) > 1 and mode.implicit_comm and indices[0].ndim:
        nbytes = math.prod(factors(x.shape, indices[0].shape, axes, aligned)[3]) * x.itemsize
        if nbytes >= SPLIT_FROM_BYTES or any(set(i.dist_attr.sharded_dims) & set(owning) for i in indices):
            if aligned:
                indices, axes = with_positions(indices[0], axes[0]), tuple(range(x.ndim))
            return _routed_gather(x, *indices, axes=axes)
    return _gather(x, *indices, axes=axes, aligned=aligned)


def with_positions(index: DistTensor, axis: int) -> list[DistTensor]:
    """An index for every axis: `index` for `axis`, and for the others each element's own position."""

    def positions(other: int) -> DistTensor:
        layout = DistAttr.of(index.mesh, (index.dist_attr.dims_mapping[other],))
        line = arange(index.shape[other], index.mesh, layout, device=index.device)
        return broadcast_to(reshape(line, resized((1,) * index.ndim, other, len(line))), index.shape)

    return [index if other == axis else positions(other) for other in range(index.ndim)]


def picked_shape(x: DistTensor, indices: Sequence[DistTensor], axes: tuple[int, ...]) -> Shape:
    return factors(x.shape, indices[0].shape, axes, False)[3]


def integer_indices(indices: DistTensor) -> DistTensor:
    if indices.dtype.kind in "iu":
        return indices
    if indices.size and indices.dtype.kind != "b":
        raise IndexingError(f"indices must be integers or bools, not {indices.dtype}")
    return indices.astype(np.intp)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> DistTensor:
    x, index = tensors_of([a, indices])
    x, axis = (ravel(x), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    index = integer_indices(index)
    if mode not in ("raise", "wrap", "clip"):
        return NotImplemented
    if mode != "raise" and x.shape[axis]:
        index = index.astype(np.intp)
        index = index % x.shape[axis] if mode == "wrap" else index.clip(0, x.shape[axis] - 1)
    return moveaxis(gather(x, [index], (axis,)), range(index.ndim), range(axis, axis + index.ndim))


def aligned_shape(name: str, x: DistTensor, index: DistTensor, axis: int) -> Shape:
    """What the two broadcast to, with length 1 on `axis`."""
    if index.dtype.kind not in "iu":
        raise IndexingError(f"{name}: indices must be integers, not {index.dtype}")
    if index.ndim != x.ndim:
        raise ShapeError(f"{name}: indices of shape {index.shape} need as many axes as {x.shape}")
    try:
        return np.broadcast_shapes(resized(x.shape, axis, 1), resized(index.shape, axis, 1))
    except ValueError:
        raise IndexingError(f"{name}: indices of shape {index.shape} do not fit {x.shape}") from None


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> DistTensor:
    x, index = tensors_of([arr, indices])
    x, axis = (ravel(x), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    others = aligned_shape("take_along_axis", x, index, axis)
    x, index = (broadcast_to(operand, resized(others, axis, operand.shape[axis])) for operand in (x, index))
    return gather(x, [index], (axis,), aligned=True)
