"""Reading and writing at integer arrays of indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.errors import IndexingError, ShapeError
from shardwise.kernels.reference import gather as kernels
from shardwise.layout import DistAttr, Shape, normalize_axis, parts, resized
from shardwise.ops.creation import arange, zeros_for
from shardwise.ops.shape.axes import broadcast_to, moveaxis, ravel, reshape, tensors_of
from shardwise.ops.shape.joining import concatenate
from shardwise.ops.shape.slicing import along, sliced
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import declare
from shardwise.runtime.moves import moved
from shardwise.runtime.op import like_first
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor

# Over a split axis, each rank holds a term of all that is picked at once. Past this size, and past a
# shard's, picking goes in rounds.
ROUND_BYTES = 1024**2

# In these ops the index tensors have one shape, and address the axes `axes` of x. The picked values have
# the index's axes, then x's other axes. With `aligned`, as in take_along_axis, those are the same axes.


def _factors(x: Shape, index: Shape, axes: tuple[int, ...], aligned: bool) -> tuple[Any, Any, Any, Shape]:
    """The axes of x, of an index and of the picked values; and the shape of those."""
    own = tuple(range(len(x)))
    if aligned:
        picks = tuple("pick" if axis in axes else axis for axis in own)
        return own, picks, picks, index
    picks = tuple(f"pick{axis}" for axis in range(len(index)))
    rest = tuple(axis for axis in own if axis not in axes)
    return own, picks, picks + rest, index + tuple(x[axis] for axis in rest)


def _gather_signature(x: Shape, *indices: Shape, axes: tuple[int, ...], aligned: bool) -> Signature:
    own, picks, values, shape = _factors(x, indices[0], axes, aligned)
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
    values: Shape, *indices: Shape, shape: Shape, axes: tuple[int, ...], aligned: bool
) -> Signature:
    own, picks, picked, _ = _factors(shape, indices[0], axes, aligned)
    return Signature((picked, *[picks] * len(indices)), (own,), (shape,), linear=((0,),))


@declare("gather_grad", _scatter_add_signature, dtype=like_first)
def _scatter_add(
    values: Array, *indices: Array, shape: Shape, axes: tuple[int, ...], aligned: bool, site: Site
) -> Array:
    total = buffers.empty_like(values, site.shape)
    total.fill(0)
    return kernels.Picks(indices, axes, aligned, shape, site.box).write(total, values, adds=True)


def _scatter_signature(x: Shape, values: Shape, *indices: Shape, axes: tuple[int, ...]) -> Signature:
    own, picks, picked, _ = _factors(x, indices[0], axes, False)
    unsplit = (None,) * len(picks)
    inputs = (own, unsplit + picked[len(picks) :], *[unsplit] * len(indices))
    return Signature(inputs, (own,), (x,), linear=((0, 1),), only_moves=True, relocates=False)


def _scatter_gradient(
    g: DistTensor, _: Any, x: Any, values: Any, *indices: DistTensor, axes: tuple[int, ...]
) -> list[Any]:
    def for_values() -> DistTensor:
        # Of values written to one place, only the last had an effect.
        turns = reshape(
            arange(indices[0].size, g.mesh, device=g.device), indices[0].shape + (1,) * (g.ndim - len(axes))
        )
        last = gather(scatter(zeros_for(x, turns.dtype), indices, axes, turns), indices, axes)
        return np.where(last == turns, gather(g, indices, axes), 0)  # type: ignore[return-value]

    return [
        lambda: scatter(g.detach(), indices, axes, zeros_for(values, g.dtype)),
        for_values,
        *[None] * len(indices),
    ]


@declare(
    "scatter",
    _scatter_signature,
    dtype=like_first,
    gradient=_scatter_gradient,
    saves=range(2, 66),
    overwrites=(0,),
    raises=True,
)
def _scatter(x: Array, values: Array, *indices: Array, axes: tuple[int, ...], site: Site) -> Array:
    return kernels.Picks(indices, axes, False, site.outputs[0].shape, site.box).write(x, values, adds=False)


def _rounds(
    x: DistTensor, axes: tuple[int, ...], picked: Shape, axis: int, index: DistTensor
) -> Sequence[range]:
    """Stretches of the index along `axis`, each of which picks about a shard's worth."""
    splits = math.prod(x.dist_attr.part_count(a) for a in axes)
    if splits == 1 or not index.ndim or not picked[axis]:
        return ()
    limit = max(ROUND_BYTES, x.nbytes // splits)
    count = min(-(-math.prod(picked) * x.itemsize // limit), picked[axis])
    return parts(picked[axis], count) if count > 1 else ()


def _stretch(x: DistTensor, axis: int, indices: range) -> DistTensor:
    return sliced(x, index=along(x.shape, axis, indices))


def gather(
    x: DistTensor, indices: Sequence[DistTensor], axes: tuple[int, ...], aligned: bool = False
) -> DistTensor:
    axis = axes[0] if aligned else 0
    rounds = _rounds(x, axes, _factors(x.shape, indices[0].shape, axes, aligned)[3], axis, indices[0])
    if not rounds:
        return _gather(x, *indices, axes=axes, aligned=aligned)
    results = []
    for stretch in rounds:
        some = [_stretch(index, axis, stretch) for index in indices]
        some = [moved(index, _without(index.dist_attr, x.dist_attr.sharded_dims), "gather") for index in some]
        term = _gather(x, *some, axes=axes, aligned=aligned)
        mapping = list(term.dist_attr.dims_mapping)
        mapping[axis] += tuple(term.dist_attr.partial)
        results.append(moved(term, term.dist_attr.reduced().with_mapping(mapping), "gather"))
    return concatenate(results, axis)


def _without(attr: DistAttr, dims: Sequence[int]) -> DistAttr:
    return attr.with_mapping(tuple(dim for dim in axis if dim not in dims) for axis in attr.dims_mapping)


def scatter(
    x: DistTensor, indices: Sequence[DistTensor], axes: tuple[int, ...], values: DistTensor
) -> DistTensor:
    """`x`, which the caller gives up, with `values` at the indices."""
    picked = picked_shape(x, indices, axes)
    values, layout = broadcast_to(values, picked), x.dist_attr
    rounds = _rounds(x, axes, picked, 0, indices[0]) if values.dist_attr.sharded_dims else ()
    if not rounds:
        return _scatter(x, values, *indices, layout=layout, axes=axes, donate=(0,))
    # The first round copies, so that a bad index in a later one leaves the caller's tensor as it was.
    for stretch in rounds:
        some = [_stretch(operand, 0, stretch) for operand in (values, *indices)]
        x = _scatter(x, *some, layout=layout, axes=axes, donate=(0,) if stretch.start else ())
    return x


def picked_shape(x: DistTensor, indices: Sequence[DistTensor], axes: tuple[int, ...]) -> Shape:
    return _factors(x.shape, indices[0].shape, axes, False)[3]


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


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> DistTensor:
    x, index = tensors_of([arr, indices])
    x, axis = (ravel(x), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    if index.dtype.kind not in "iu":
        raise IndexingError(f"take_along_axis: indices must be integers, not {index.dtype}")
    if index.ndim != x.ndim:
        raise ShapeError(f"take_along_axis: indices of shape {index.shape} need as many axes as {x.shape}")
    try:
        others = np.broadcast_shapes(resized(x.shape, axis, 1), resized(index.shape, axis, 1))
    except ValueError:
        raise IndexingError(f"take_along_axis: indices of shape {index.shape} do not fit {x.shape}") from None
    x, index = (broadcast_to(operand, resized(others, axis, operand.shape[axis])) for operand in (x, index))
    return gather(x, [index], (axis,), aligned=True)
