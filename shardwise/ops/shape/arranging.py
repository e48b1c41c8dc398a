"""NumPy's other spellings of joining, splitting and turning."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.errors import ArgumentError, AxisError, ShapeError
from shardwise.layout import normalize_axes, normalize_axis
from shardwise.ops.composing import NoRule, composes, indices_along, read, tensors
from shardwise.ops.shape.axes import with_ndim
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import leaves


def _with_depth(x: Any) -> Any:
    return x.copy() if x.ndim > 2 else with_ndim(x, 2)[..., None].copy()


@composes(np.atleast_3d)
def atleast_3d(*arys: Any) -> Any:
    results = tuple(map(_with_depth, tensors(*arys)))
    return results if len(results) > 1 else results[0]


@composes(np.dstack)
def dstack(tup: Any) -> Any:
    return np.concatenate(list(map(_with_depth, tensors(*tup))), 2)


def _split(name: str, ary: Any, indices_or_sections: Any, axis: int, least: int) -> Any:
    if np.ndim(ary) < least:
        raise ShapeError(f"{name} needs at least {least} axes, but the shape is {np.shape(ary)}")
    return np.split(tensors(ary, indices_or_sections)[0], read(indices_or_sections, name), axis)


@composes(np.vsplit)
def vsplit(ary: Any, indices_or_sections: Any) -> Any:
    return _split("vsplit", ary, indices_or_sections, 0, 2)


@composes(np.dsplit)
def dsplit(ary: Any, indices_or_sections: Any) -> Any:
    return _split("dsplit", ary, indices_or_sections, 2, 3)


def _depth(nest: Any) -> int:
    if isinstance(nest, tuple):
        raise NoRule
    if not isinstance(nest, list):
        return 0
    depths = set(map(_depth, nest))
    if len(depths) != 1:
        raise ShapeError("block takes lists that are not empty, all nested to the same depth")
    return depths.pop() + 1


@composes(np.block)
def block(arrays: Any) -> Any:
    model, depth = leaves(arrays, DistTensor)[0], _depth(arrays)

    def ndim_of(nest: Any) -> int:
        return max(map(ndim_of, nest)) if isinstance(nest, list) else np.ndim(nest)

    def joined(nest: Any, level: int) -> Any:
        if not level:
            return with_ndim(tensors(model, nest)[1], ndim)
        return np.concatenate([joined(part, level - 1) for part in nest], -level)

    ndim = max(depth, ndim_of(arrays))
    return joined(arrays, depth).copy()


@composes(np.rollaxis)
def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    if not -a.ndim <= start <= a.ndim:
        raise AxisError(start, a.ndim)
    axis, start = normalize_axis(axis, a.ndim), start + a.ndim * (start < 0)
    return np.moveaxis(a, axis, start - (axis < start))


@composes(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    if len(axes) != 2:
        raise ArgumentError(f"rot90 turns in the plane of two axes, not of {axes}")
    first, second = normalize_axes(axes, m.ndim)
    flipped = np.flip(m, [(), (second,), (first, second), (first,)][k % 4])
    return flipped.swapaxes(first, second) if k % 2 else flipped


@composes(np.diagflat)
def diagflat(v: Any, k: int = 0) -> Any:
    return np.diag(v.ravel(), k)


@composes(np.linalg.diagonal)
def _last_diagonal(x: Any, /, *, offset: int = 0) -> Any:
    return np.diagonal(x, offset, -2, -1)


@composes(np.linalg.trace)
def _last_trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return np.trace(x, offset, -2, -1, dtype)


@composes(np.trim_zeros)
def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Any:
    if trim.lower() not in ("fb", "bf", "f", "b"):
        raise ArgumentError(f"trim_zeros: trim is 'f', 'b' or 'fb', not {trim!r}")
    key = [slice(None)] * filt.ndim
    for index in normalize_axes(axis, filt.ndim):
        used = (filt != 0).any(tuple(other for other in range(filt.ndim) if other != index))
        places, length = indices_along(used, 0), filt.shape[index]
        start = int(read(places.min(initial=length, where=used), "trim_zeros"))
        stop = int(read(places.max(initial=-1, where=used), "trim_zeros")) + 1
        key[index] = slice(start * ("f" in trim.lower()), stop if "b" in trim.lower() or not stop else None)
    return filt[tuple(key)]


@composes(np.apply_over_axes)
def apply_over_axes(func: Any, a: Any, axes: Any) -> Any:
    for axis in np.ravel(axes).tolist():
        axis, result = normalize_axis(axis, a.ndim), func(a, axis % a.ndim)
        if np.ndim(result) not in (a.ndim, a.ndim - 1):
            raise ShapeError(f"apply_over_axes: the function turned shape {a.shape} into {np.shape(result)}")
        a = tensors(a, result if np.ndim(result) == a.ndim else np.expand_dims(result, axis))[1]
    return a
