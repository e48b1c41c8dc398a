"""Reductions whose result, over a sharded axis, is a partial."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.comm.devices import Array, array_module
from shardwise.comm.dtypes import as_dtype, identity, is_inexact, working_dtype
from shardwise.errors import ShapeError
from shardwise.layout import DistAttr, Shape, TensorSpec, normalize_axes
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import Function, define_op
from shardwise.runtime.op import like_first
from shardwise.runtime.ops.elementwise import astype
from shardwise.runtime.ops.moves import reduced
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor


def reduction_signature(reduction: str) -> Any:
    def signature(x: Shape, *, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Signature:
        axes = normalize_axes(axis, len(x))
        if reduction in ("max", "min") and any(x[a] == 0 for a in axes):
            raise ShapeError(f"shape {x} has nothing along axis {axis} to take the {reduction} of")
        kept = [a for a in range(len(x)) if keepdims or a not in axes]
        result = tuple(None if a in axes else a for a in kept)
        shape = tuple(1 if a in axes else x[a] for a in kept)
        return Signature((tuple(range(len(x))),), (result,), (shape,), linear=((0,),), reduction=reduction)

    return signature


def _spread_signature(g: Shape, *, shape: Shape, axis: tuple[int, ...]) -> Signature:
    kept = [a for a in range(len(shape)) if len(g) == len(shape) or a not in axis]
    axes = tuple(None if a in axis else a for a in kept)
    return Signature((axes,), (tuple(range(len(shape))),), (shape,), linear=((0,),), only_moves=True)


@define_op(
    "spread", _spread_signature, dtype=like_first, saves=(),
    gradient=lambda g, _, x, shape, axis: (sum(g, axis, keepdims=x.ndim == len(shape)),),
)  # fmt: skip
def _spread(g: Array, *, shape: Shape, axis: tuple[int, ...], site: Site) -> Array:
    flat = [1 if a in axis else length for a, length in enumerate(site.shape)]
    return array_module(g).broadcast_to(g.reshape(flat), site.shape)


def spread(g: DistTensor, like: TensorSpec | DistTensor, axis: Any) -> DistTensor:
    """Repeat a reduction's result along the reduced axes, in the shards of `like`, as a view."""
    layout: DistAttr = like.dist_attr.reduced()
    return _spread(g, layout=layout, shape=like.shape, axis=normalize_axes(axis, like.ndim))


def _sum_dtype(x: Array, *, dtype: Any = None, **_: Any) -> np.dtype:
    return np.sum(x, dtype=dtype).dtype


@define_op(
    "sum", reduction_signature("sum"), dtype=_sum_dtype, saves=(),
    gradient=lambda g, _, x, axis=None, **__: (spread(g, x, axis),),
)  # fmt: skip
def _sum(x: Array, *, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Array:
    return x.sum(axis=axis, dtype=dtype, keepdims=keepdims)


@implements(np.sum)
def sum(a: DistTensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> DistTensor:
    result = a.dtype if dtype is None else as_dtype(dtype)
    axis = normalize_axes(axis, a.ndim)
    if working_dtype(result) != result:
        wide = _sum(astype(a, result), axis=axis, keepdims=keepdims, dtype=working_dtype(result))
        return astype(wide, result)
    return _sum(a, axis=axis, keepdims=keepdims, dtype=None if dtype is None else result)


@implements(np.mean)
def mean(a: DistTensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> DistTensor:
    result = as_dtype(dtype if dtype is not None else a.dtype if is_inexact(a.dtype) else np.float64)
    count = math.prod(a.shape[index] for index in normalize_axes(axis, a.ndim))
    return astype(sum(a, axis, working_dtype(result), keepdims=keepdims) / count, result)


def sum_to_shape(x: DistTensor, shape: Shape) -> DistTensor:
    """Undo broadcasting."""
    extra = x.ndim - len(shape)
    if extra:
        x = sum(x, tuple(range(extra)))
    stretched = tuple(axis for axis, length in enumerate(shape) if length != x.shape[axis])
    return sum(x, stretched, keepdims=True) if stretched else x


def _extreme(reduction: str) -> Function:
    def kernel(x: Array, *, axis: Any = None, keepdims: bool = False) -> Array:
        if x.size:
            return getattr(x, reduction)(axis=axis, keepdims=keepdims)
        shape = x.sum(axis=axis, keepdims=keepdims).shape
        return array_module(x).full(shape, identity(reduction, x.dtype), x.dtype)

    def gradient(
        g: DistTensor, out: DistTensor, x: DistTensor, axis: Any = None, keepdims: bool = False
    ) -> Any:
        # Equal extremes share the gradient.
        winners = astype(x == spread(reduced(out, reduction), x, axis), g.dtype)
        return (winners * spread(g / sum(winners, axis, keepdims=keepdims), x, axis),)

    return Function(reduction, reduction_signature(reduction), kernel, gradient=gradient, dtype=like_first)


_max, _min = _extreme("max"), _extreme("min")


@implements(np.max, np.amax)
def max(a: DistTensor, axis: Any = None, *, keepdims: bool = False) -> DistTensor:
    return _max(a, axis=normalize_axes(axis, a.ndim), keepdims=keepdims)


@implements(np.min, np.amin)
def min(a: DistTensor, axis: Any = None, *, keepdims: bool = False) -> DistTensor:
    return _min(a, axis=normalize_axes(axis, a.ndim), keepdims=keepdims)
