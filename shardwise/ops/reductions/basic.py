"""Reductions whose result, over a sharded axis, is a partial."""

from __future__ import annotations

import builtins
import math
from functools import partial
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import HALF_FLOATS, as_dtype, identity, is_inexact, working_dtype
from shardwise.errors import ArgumentError, ShapeError
from shardwise.layout import DistAttr, Shape, TensorSpec, normalize_axes
from shardwise.ops.elementwise.gradients import masked
from shardwise.ops.elementwise.ufuncs import astype, require_cast
from shardwise.ops.released import as_released
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.cost import STRIDED_VIEW
from shardwise.runtime.dispatch import Function, declare
from shardwise.runtime.moves import reduced
from shardwise.runtime.op import like_first
from shardwise.runtime.operands import as_tensor
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor


def reduction_signature(reduction: str, linear: bool = True, needs_elements: bool = False) -> Any:
    def signature(x: Shape, *, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Signature:
        axes = normalize_axes(axis, len(x))
        if needs_elements and builtins.any(x[a] == 0 for a in axes):
            raise ShapeError(f"shape {x} has no elements along axis {axis} to choose from")
        kept = [a for a in range(len(x)) if keepdims or a not in axes]
        result = tuple(None if a in axes else a for a in kept)
        shape = tuple(1 if a in axes else x[a] for a in kept)
        return Signature(
            (tuple(range(len(x))),), (result,), (shape,), linear=((0,),) * linear, reduction=reduction
        )

    return signature


def _spread_signature(g: Shape, *, shape: Shape, axis: tuple[int, ...]) -> Signature:
    kept = [a for a in range(len(shape)) if len(g) == len(shape) or a not in axis]
    axes = tuple(None if a in axis else a for a in kept)
    return Signature((axes,), (tuple(range(len(shape))),), (shape,), linear=((0,),), only_moves=True)


@declare(
    "spread", _spread_signature, dtype=like_first, saves=(), cost=STRIDED_VIEW,
    gradient=lambda g, _, x, shape, axis: (g.sum(axis, keepdims=x.ndim == len(shape)),),
)  # fmt: skip
def _spread(g: Array, *, shape: Shape, axis: tuple[int, ...], site: Site) -> Array:
    flat = [1 if a in axis else length for a, length in enumerate(site.shape)]
    return array_module(g).broadcast_to(g.reshape(flat), site.shape)


def spread(g: DistTensor, like: TensorSpec | DistTensor, axis: Any) -> DistTensor:
    """Repeat a reduction's result along the reduced axes, in the shards of `like`, as a view."""
    layout: DistAttr = like.dist_attr.reduced()
    return _spread(g, layout=layout, shape=like.shape, axis=normalize_axes(axis, like.ndim))


def selected(a: Any, where: Any, neutral: Any) -> DistTensor:
    """`a`, with `neutral` in place of the elements that a reduction's `where` leaves out."""
    if where is True:
        return a
    a, where = (as_tensor(value, a if isinstance(a, DistTensor) else where) for value in (a, where))
    require_cast(where.dtype, np.dtype(bool), "safe", "where=")
    if np.broadcast_shapes(a.shape, where.shape) != a.shape:
        raise ShapeError(f"where= has shape {where.shape}, which does not broadcast to {a.shape}")
    return masked(a, where) if neutral == 0 else np.where(where, a, a.dtype.type(neutral))


def _sum_dtype(x: Array, *, dtype: Any = None, **_: Any) -> np.dtype:
    return np.sum(x, dtype=dtype).dtype


@declare(
    "sum", reduction_signature("sum"), dtype=_sum_dtype, saves=(),
    gradient=lambda g, _, x, axis=None, **__: (spread(g, x, axis),),
)  # fmt: skip
def _sum(x: Array, *, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Array:
    return x.sum(axis=axis, dtype=dtype, keepdims=keepdims)


def _prod_gradient(g: DistTensor, _: Any, x: DistTensor, axis: Any, keepdims: bool, dtype: Any) -> Any:
    """The product of the other elements. Dividing alone would fail at a zero."""
    zero = x == 0
    nonzero = x + zero
    rest = reduced(prod(nonzero, axis, keepdims=True), "prod") / nonzero
    return (spread(g, x, axis) * masked(rest, sum(zero, axis, keepdims=True) == zero),)


@declare(
    "prod", reduction_signature("prod", linear=False), dtype=_sum_dtype, saves=(0,), gradient=_prod_gradient
)
def _prod(x: Array, *, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Array:
    return x.prod(axis=axis, dtype=dtype, keepdims=keepdims)


def _accumulated(op: Function, a: DistTensor, axis: Any, dtype: Any, keepdims: bool) -> DistTensor:
    spec = a._spec
    result = spec.dtype if dtype is None else as_dtype(dtype)
    axis = normalize_axes(axis, len(spec.shape))
    if result in HALF_FLOATS:
        wide = op(astype(a, result), axis=axis, keepdims=keepdims, dtype=working_dtype(result))
        return astype(wide, result)
    return op(a, axis=axis, keepdims=keepdims, dtype=None if dtype is None else result)


@implements(np.sum)
def sum(
    a: DistTensor,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> DistTensor:
    total = _accumulated(_sum, selected(a, where, 0), axis, dtype, keepdims)
    return total if initial is None else total + total.dtype.type(initial)


@implements(np.prod)
def prod(
    a: DistTensor,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> DistTensor:
    total = _accumulated(_prod, selected(a, where, 1), axis, dtype, keepdims)
    return total if initial is None else total * total.dtype.type(initial)


def count_of(a: DistTensor, axis: Any, keepdims: bool, where: Any, dtype: np.dtype) -> Any:
    """How many elements go into each result of a reduction: a number, or with `where` a tensor."""
    if where is True:
        return math.prod(a.shape[index] for index in normalize_axes(axis, a.ndim))
    counts = sum(np.ones_like(a, bool), axis, keepdims=keepdims, where=where)  # type: ignore[arg-type]
    return astype(reduced(counts, "count"), dtype)


def mean_dtype(a: Any, dtype: Any = None) -> np.dtype:
    return as_dtype(dtype if dtype is not None else a.dtype if is_inexact(a.dtype) else np.float64)


@implements(np.mean)
def mean(
    a: DistTensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> DistTensor:
    a = selected(a, where, 0)
    result = mean_dtype(a, dtype)
    total = sum(a, axis, working_dtype(result), keepdims=keepdims)
    return astype(total / count_of(a, axis, keepdims, where, mean_dtype(total)), result)


def sum_to_shape(x: DistTensor, shape: Shape) -> DistTensor:
    """Undo broadcasting."""
    extra = x.ndim - len(shape)
    if extra:
        x = sum(x, tuple(range(extra)))
    stretched = tuple(axis for axis, length in enumerate(shape) if length != x.shape[axis])
    return sum(x, stretched, keepdims=True) if stretched else x


def _extreme_op(reduction: str) -> Function:
    def kernel(x: Array, *, axis: Any = None, keepdims: bool = False) -> Array:
        if x.size:
            return getattr(x, reduction)(axis=axis, keepdims=keepdims)
        shape = x.sum(axis=axis, keepdims=keepdims).shape
        return array_module(x).full(shape, identity(reduction, x.dtype), x.dtype)

    def gradient(
        g: DistTensor, out: DistTensor, x: DistTensor, axis: Any = None, keepdims: bool = False
    ) -> Any:
        # Equal extremes share the gradient.
        winners = (x == spread(reduced(out, reduction), x, axis)) | (x != x)
        ties = astype(sum(winners, axis, keepdims=keepdims), working_dtype(g.dtype))
        return (masked(spread(g / ties, x, axis), winners),)

    signature = reduction_signature(reduction, needs_elements=True)
    return Function(reduction, signature, kernel, gradient=gradient, dtype=like_first)


def _extreme(
    op: Function, ufunc: np.ufunc, a: Any, axis: Any, keepdims: bool, initial: Any, where: Any
) -> Any:
    axis = normalize_axes(axis, a.ndim)
    if initial is None:
        if where is not True:
            raise ArgumentError(f"{op.name} with where= needs initial=, for when no element is left")
        return op(a, axis=axis, keepdims=keepdims)
    a = selected(a, where, identity(op.name, a.dtype))
    if not a.size:
        return np.full_like(sum(a.detach(), axis, keepdims=keepdims), initial, a.dtype)
    return ufunc(op(a, axis=axis, keepdims=keepdims), a.dtype.type(initial))


_max, _min = _extreme_op("max"), _extreme_op("min")


@implements(np.max, np.amax)
def max(
    a: DistTensor, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> DistTensor:
    return _extreme(_max, np.maximum, a, axis, keepdims, initial, where)


@implements(np.min, np.amin)
def min(
    a: DistTensor, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> DistTensor:
    return _extreme(_min, np.minimum, a, axis, keepdims, initial, where)


def _logical_op(name: str, reduction: str) -> Function:
    def kernel(x: Array, **attrs: Any) -> Array:
        return getattr(x, name)(**attrs)

    return Function(name, reduction_signature(reduction), kernel, dtype=lambda *_, **__: np.dtype(bool))


_any, _all = _logical_op("any", "max"), _logical_op("all", "min")


@implements(np.any)
def any(a: DistTensor, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> DistTensor:
    return _any(selected(a, where, 0), axis=normalize_axes(axis, a.ndim), keepdims=keepdims)


@implements(np.all)
def all(a: DistTensor, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> DistTensor:
    return _all(selected(a, where, 1), axis=normalize_axes(axis, a.ndim), keepdims=keepdims)


def _reduce_method(function: Any, array: Any, axis: Any = 0, dtype: Any = None, **options: Any) -> Any:
    if dtype is not None:
        if function not in (sum, prod):
            return NotImplemented
        options["dtype"] = dtype
    axis = None if axis == 0 and not array.ndim else axis
    if function not in (any, all) or "initial" not in options:
        return function(array, axis, **options)
    initial, combine = options.pop("initial"), np.logical_or if function is any else np.logical_and
    if initial is None:
        return NotImplemented
    return as_released(
        f"{combine.__name__}.reduce",
        (array, options),
        lambda: combine(function(array, axis, **options), bool(initial)),
    )


for _ufunc, _function in {
    np.add: sum,
    np.multiply: prod,
    np.maximum: max,
    np.minimum: min,
    np.logical_or: any,
    np.logical_and: all,
}.items():
    implements((_ufunc, "reduce"))(partial(_reduce_method, _function))
