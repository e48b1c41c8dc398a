"""The largest or smallest elements along an axis. Each rank offers only its own best."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.errors import ArgumentError, DTypeError
from shardwise.kernels.reference.grouping import zeros_like
from shardwise.kernels.reference.order import at, extremes
from shardwise.layout import Shape, TensorSpec, normalize_axis, resized
from shardwise.ops.indexing.owners import key_dtype
from shardwise.ops.indexing.sorting import argsort, as_slices, from_slices
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import declare
from shardwise.runtime.mode import switched
from shardwise.runtime.moves import reduced
from shardwise.runtime.routing import Routing, share
from shardwise.runtime.tensor import DistTensor

# All ranks' candidates for a slice may be this many, or as many as a rank holds. For more, it is sorted.
_FEW_CANDIDATES = 4096


def _axes(x: Shape, axis: int) -> tuple[Any, Any]:
    """Of the input and of the results."""
    return tuple(range(len(x))), tuple(None if other == axis else other for other in range(len(x)))


def _signature(x: Shape, *, axis: int, k: int, largest: bool) -> Signature:
    own, best = _axes(x, axis)
    return Signature((own,), (best, best), (resized(x, axis, k),) * 2)


def _routing(x: TensorSpec, *, layout: Any, axis: int, k: int, largest: bool) -> Routing:
    attr, longest = x.attr.reduced(), share(x, axes=[axis])
    best = attr.with_mapping(() if other == axis else dims for other, dims in enumerate(attr.dims_mapping))
    candidates = share(x) / max(longest, 1) * min(k, longest)
    nbytes = candidates * (x.dtype.itemsize + key_dtype(x.shape[axis]).itemsize)
    return Routing([attr], [best, best], attr.dims_mapping[axis], [nbytes])


def _gradient(g: Any, out: Any, x: TensorSpec, axis: int, **_: Any) -> tuple[Any]:
    return (_spread(g[0], out[1], layout=x.attr, shape=x.shape, axis=axis),)


@declare(
    "topk",
    _signature,
    routing=_routing,
    dtype=lambda x, **_: (x.dtype, np.dtype(np.intp)),
    gradient=_gradient,
    saves=("out",),
)
def _topk(x: Array, *, axis: int, k: int, largest: bool, site: Site) -> tuple[Array, Array]:
    slices, whole = as_slices(x, (axis,)), site.inputs[0]
    positions = extremes(slices, min(k, slices.shape[1]), largest)
    values = at(slices, positions)
    if site.router.size > 1:
        counts = [min(k, len(whole.box(peer)[axis])) for peer in site.router.group]
        positions = (positions + site.input_boxes[0][axis].start).astype(key_dtype(whole.shape[axis]))
        (values, positions), _ = site.router.gather([values.T, positions.T], counts)
        best = extremes(values.T, k, largest)
        values, positions = at(values.T, best), at(positions.T, best)
    return from_slices(values, site.shape, axis), from_slices(positions.astype(np.intp), site.shape, axis)


def _spread_signature(g: Shape, positions: Shape, *, shape: Shape, axis: int) -> Signature:
    own, best = _axes(shape, axis)
    return Signature((best, best), (own,), (shape,))


@declare("topk_grad", _spread_signature, dtype=lambda g, *_, **__: g.dtype)
def _spread(g: Array, positions: Array, *, shape: Shape, axis: int, site: Site) -> Array:
    xp, held, g = array_module(g), site.box[axis], as_slices(g, (axis,))
    # Other ranks' positions go to a spare column.
    positions = as_slices(positions, (axis,)) - held.start
    positions = xp.where((positions >= 0) & (positions < len(held)), positions, len(held))
    slices = zeros_like(g, (len(g), len(held) + 1))
    slices[xp.arange(len(g))[:, None], positions] = g
    return from_slices(xp.ascontiguousarray(slices[:, :-1]), site.shape, axis)


def topk(x: DistTensor, k: int, axis: int = -1, largest: bool = True) -> tuple[DistTensor, DistTensor]:
    """The `k` largest or smallest values along an axis, in order, and their indices.

    Ties go to the lower index, and NaN counts as the largest value.
    """
    if not isinstance(x, DistTensor) or x.dtype.kind == "c":
        raise DTypeError(f"topk takes a DistTensor of real numbers, not {x!r}")
    axis = normalize_axis(axis, x.ndim)
    length, ranks = x.shape[axis], x.dist_attr.part_count(axis)
    if not isinstance(k, int | np.integer) or not 0 <= k <= length:
        raise ArgumentError(f"topk: k is a whole number from 0 to the axis's length of {length}, not {k!r}")
    if k * ranks <= max(length // ranks, _FEW_CANDIDATES) or ranks == 1:
        return _topk(x, axis=axis, k=int(k), largest=bool(largest))
    before = (slice(None),) * axis
    with switched(released_layouts=False):
        if largest:
            indices = length - 1 - argsort(np.flip(x.detach(), axis), axis)[*before, ::-1][*before, :k]  # type: ignore[arg-type]
        else:
            indices = argsort(x.detach(), axis)[*before, :k].copy()
    return reduced(np.take_along_axis(x, indices, axis), "topk"), indices  # type: ignore[arg-type]
