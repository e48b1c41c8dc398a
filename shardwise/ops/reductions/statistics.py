"""Reductions made of several steps. None of them gathers its input."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import identity, is_inexact, working_dtype
from shardwise.errors import ArgumentError, DTypeError, ShapeError, ShardwiseError
from shardwise.layout import Shape, normalize_axes, normalize_axis
from shardwise.ops.composing import composes, refuse, tensors
from shardwise.ops.elementwise.gradients import masked
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.reductions import basic as reductions
from shardwise.ops.reductions.basic import count_of, mean_dtype, reduction_signature, selected, spread
from shardwise.ops.released import as_released
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import Function, declare
from shardwise.runtime.moves import reduced
from shardwise.runtime.operands import as_tensor
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor

# BLAS adds a dot product up in one run, so a long one is cut to keep its rounding error small.
_DOT_LENGTH = 1 << 16
_NOT_HERE = np.iinfo(np.intp).max


def _position_signature(
    x: Shape, best: Shape | None = None, *, axis: Any = None, keepdims: bool = False
) -> Signature:
    """Given the extreme itself, the search may be split: the lowest position that holds it wins."""
    signature = reduction_signature("min", linear=False, needs_elements=True)(x, axis=axis, keepdims=keepdims)
    kept = tuple(None if a in normalize_axes(axis, len(x)) else a for a in range(len(x)))
    return replace(signature, inputs=(kept, None) if best is None else (signature.inputs[0], kept))


def _position_handler(name: str, extreme: Callable[..., DistTensor]) -> Callable[..., DistTensor]:
    def kernel(x: Array, best: Any, *, axis: int | None, keepdims: bool, site: Site) -> Array:
        xp, box = array_module(x), site.input_boxes[0]
        if not x.size:
            return xp.full(site.shape, _NOT_HERE, np.intp)
        found = xp.asarray(getattr(x, name)(axis=axis, keepdims=True))
        if best is None:
            return found.reshape(site.shape)
        if axis is None:
            index = xp.unravel_index(found, x.shape)
            mine, shifted = x[index], tuple(at + held.start for at, held in zip(index, box, strict=True))
            found = xp.ravel_multi_index(shifted, site.inputs[0].shape)
        else:
            mine, found = xp.take_along_axis(x, found, axis), found + box[axis].start
        return xp.where((mine == best) | (mine != mine), found, _NOT_HERE).reshape(site.shape)

    op = Function(name, _position_signature, kernel, dtype=lambda *_, **__: np.dtype(np.intp))

    def handler(a: DistTensor, axis: Any = None, *, keepdims: bool = False) -> DistTensor:
        axis, best = None if axis is None else normalize_axis(axis, a.ndim), None
        if any(a.dist_attr.dims_mapping[index] for index in normalize_axes(axis, a.ndim)):
            best = reduced(extreme(a, axis, keepdims=True).detach(), name)
        return op(a, best, axis=axis, keepdims=keepdims)

    return handler


implements(np.argmax)(_position_handler("argmax", reductions.max))
implements(np.argmin)(_position_handler("argmin", reductions.min))


def _conjugate(x: DistTensor) -> DistTensor:
    return x.conj() if x.dtype.kind == "c" else x


@declare(
    "squared_norm", reduction_signature("sum", linear=False), saves=(0,),
    dtype=lambda x, **_: working_dtype(x.real.dtype),
    gradient=lambda g, _, x, axis, keepdims: (spread(2 * g, x, axis) * _conjugate(x),),
)  # fmt: skip
def _squared_norm(x: Array, *, axis: tuple[int, ...], keepdims: bool, site: Site) -> Array:
    xp, x = array_module(x), x.astype(working_dtype(x.dtype), copy=False)
    if xp is np and len(axis) == x.ndim:
        flat = x.reshape(-1)
        if flat.size <= _DOT_LENGTH:
            return np.vdot(flat, flat).real.reshape(site.shape)
        runs = (flat[at : at + _DOT_LENGTH] for at in range(0, flat.size, _DOT_LENGTH))
        return np.sum([np.vdot(run, run).real for run in runs], dtype=x.real.dtype).reshape(site.shape)
    squares = xp.square(x.real) + xp.square(x.imag) if x.dtype.kind == "c" else xp.square(x)
    return squares.sum(axis=axis, keepdims=keepdims)


@declare(
    "root",
    "...->...",
    saves=("out",),
    gradient=lambda g, out, _: (masked(g, out != 0) / (2 * out + (out == 0)),),
)
def _root(x: Array) -> Array:
    """The square root, with the gradient 0 at 0 that a norm needs."""
    return array_module(x).sqrt(x)


def _variance(
    a: Any, axis: Any, dtype: Any, ddof: Any, keepdims: bool, where: Any, mean: Any, correction: Any
) -> DistTensor:
    """In the working dtype. Deviations are taken before squares, so a large mean costs no precision."""
    if correction is not None and ddof:
        raise ArgumentError("ddof and correction are two names for one thing; give only one")
    a = astype(
        a, working_dtype(np.result_type(mean_dtype(a), mean_dtype(a, dtype)) if dtype else mean_dtype(a))
    )
    if mean is None:
        # The variance is flat in the mean, so no gradient needs to flow through it.
        mean = reduced(reductions.mean(a.detach(), axis, keepdims=True, where=where), "var")
    total = _squared_norm(selected(a - mean, where, 0), axis=normalize_axes(axis, a.ndim), keepdims=keepdims)
    freedom = count_of(a, axis, keepdims, where, total.dtype) - (ddof if correction is None else correction)
    return total / (builtins.max(float(freedom), 0) if where is True else np.maximum(freedom, 0))


def _spread_handler(root: bool, skip_nan: bool) -> Callable[..., Any]:
    def handler(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        ddof: Any = 0,
        keepdims: bool = False,
        where: Any = True,
        mean: Any = None,
        correction: Any = None,
    ) -> Any:
        if not isinstance(a, DistTensor) or not is_inexact(mean_dtype(a, dtype)):
            return NotImplemented
        where = (a == a) & where if skip_nan else where
        variance = _variance(a, axis, dtype, ddof, keepdims, where, mean, correction)
        if skip_nan and (ddof or correction) and is_inexact(a.dtype):
            variance = np.where(
                count_of(a, axis, keepdims, where, variance.dtype) > (ddof or correction), variance, np.nan
            )  # type: ignore[assignment]
        result = np.empty(0, mean_dtype(a)).real.dtype if dtype is None else dtype
        return astype(_root(variance) if root else variance, result)

    return handler


implements(np.var)(_spread_handler(root=False, skip_nan=False))
implements(np.std)(_spread_handler(root=True, skip_nan=False))
implements(np.nanvar)(_spread_handler(root=False, skip_nan=True))
implements(np.nanstd)(_spread_handler(root=True, skip_nan=True))


@implements(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> DistTensor:
    x, axis = x if x.dtype.kind in "fc" else astype(x, float), normalize_axes(axis, x.ndim)
    if isinstance(ord, str):
        raise ArgumentError(f"{ord!r} is not the order of a vector norm; give a number")
    if ord is None or ord == 2:
        norm = _root(_squared_norm(x, axis=axis, keepdims=keepdims))
        return astype(norm, np.empty(0, x.dtype).real.dtype)
    sizes = abs(x)
    if ord == np.inf:
        return sizes.max(axis, keepdims=keepdims, initial=None if x.size else 0)
    if ord == -np.inf:
        return sizes.min(axis, keepdims=keepdims)
    if ord in (0, 1):
        return (sizes if ord else astype(sizes != 0, sizes.dtype)).sum(axis, keepdims=keepdims)
    return (sizes ** float(ord)).sum(axis, keepdims=keepdims) ** (1 / float(ord))


def _spectral_norm(x: Any, ord: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    values = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
    norm = values.sum(-1) if ord == "nuc" else values[..., 0 if ord > 0 else -1].copy()
    return np.expand_dims(norm, axes) if keepdims else norm


@implements(np.linalg.norm)
def _norm(x: DistTensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = normalize_axes(axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return _vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ShapeError(f"a norm is taken over one axis or two, not {len(axes)}; see np.linalg.vector_norm")
    if ord in (None, "fro", "f"):
        return _vector_norm(x, axis=axes, keepdims=keepdims)
    if ord in (2, -2, "nuc") and x.size:
        return as_released("norm", x, lambda: _spectral_norm(x, ord, axes, keepdims))
    if ord not in (1, -1, np.inf, -np.inf):
        return NotImplemented
    sums = _vector_norm(x, axis=axes[abs(ord) != 1], keepdims=True, ord=1)
    return _vector_norm(sums, axis=axes, keepdims=keepdims, ord=np.inf if ord > 0 else -np.inf)


@implements(np.linalg.matrix_norm)
def _matrix_norm(x: DistTensor, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return _norm(x, ord, (-2, -1), keepdims)


@implements(np.count_nonzero)
def _count_nonzero(a: DistTensor, axis: Any = None, *, keepdims: bool = False) -> DistTensor:
    return reductions.sum(astype(a, bool), axis, np.intp, keepdims=keepdims)


@implements(np.ptp)
def _ptp(a: DistTensor, axis: Any = None, *, keepdims: bool = False) -> DistTensor:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


class _NoWeight(ShardwiseError, ZeroDivisionError):
    pass


@declare("total_weight", "...->...", saves=(), gradient=lambda g, *_: (g,), raises=True)
def _nonzero_total(total: Array) -> Array:
    if (total == 0).any():
        raise _NoWeight("the weights of an average sum to zero")
    return total


@implements(np.average)
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        average = reductions.mean(a, axis, keepdims=keepdims)
        total = count_of(a, axis, keepdims, True, average.dtype)
    else:
        a, weights = (as_tensor(value, a if isinstance(a, DistTensor) else weights) for value in (a, weights))
        if weights.shape != a.shape:
            axes = normalize_axes(axis, a.ndim)
            if axis is None:
                raise DTypeError(f"average needs an axis when the weights' shape is not {a.shape}")
            if weights.shape != tuple(a.shape[index] for index in axes):
                raise ShapeError(f"weights of shape {weights.shape} do not fit axis {axis} of {a.shape}")
            weights = weights.transpose(np.argsort(axes).tolist())
            weights = weights.reshape([n if index in axes else 1 for index, n in enumerate(a.shape)])
        dtype = np.result_type(mean_dtype(a), weights.dtype)
        total = _nonzero_total(weights.sum(axis, dtype, keepdims=keepdims))
        average = (astype(a, dtype) * weights).sum(axis, keepdims=keepdims) / total
    return (average, np.full_like(average, total)) if returned else average


def _skipping_nan(function: Callable[..., DistTensor]) -> Callable[..., DistTensor]:
    def handler(a: Any, axis: Any = None, dtype: Any = None, *, where: Any = True, **options: Any) -> Any:
        return function(a, axis, dtype, where=(a == a) & where, **options)

    return handler


implements(np.nansum)(_skipping_nan(reductions.sum))
implements(np.nanprod)(_skipping_nan(reductions.prod))
implements(np.nanmean)(_skipping_nan(reductions.mean))


def _nan_extreme(reduction: str, a: Any, axis: Any, keepdims: bool, initial: Any, where: Any) -> Any:
    extreme = getattr(reductions, reduction)
    if not is_inexact(a.dtype):
        return extreme(a, axis, keepdims=keepdims, initial=initial, where=where)
    if initial is None and where is not True:
        raise ArgumentError(f"nan{reduction} with where= needs initial=, for when no element is left")
    known = a == a if where is True else (a == a) & where
    if initial is not None and initial == initial:
        return extreme(a, axis, keepdims=keepdims, initial=initial, where=known)
    neutral = identity(reduction, a.dtype)
    best = extreme(selected(a, known, neutral), axis, keepdims=keepdims, initial=initial and neutral)
    return np.where(known.any(axis, keepdims=keepdims), best, a.dtype.type(np.nan))


def _register_nan_extreme(reduction: str, function: Any, ufunc: np.ufunc, position: Any) -> None:
    @implements(function)
    def extreme(
        a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        compute = partial(_nan_extreme, reduction, a, axis, keepdims, initial, where)
        return compute() if initial is None else as_released(function.__name__, (a, where), compute)

    @composes((ufunc, "reduce"))
    def reduce(
        array: Any, axis: Any = 0, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        array = tensors(array, where)[0]
        return _nan_extreme(reduction, array, axis if array.ndim else None, keepdims, initial, where)

    @composes(position)
    def first_place(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if is_inexact(a.dtype) and a.size:
            known = a == a
            refuse(~known.any(axis), ArgumentError, f"{position.__name__} met a slice that is all NaN")
            a = selected(a.detach(), known, identity(reduction, a.dtype))
        return getattr(a, f"arg{reduction}")(axis, keepdims=keepdims)


_register_nan_extreme("max", np.nanmax, np.fmax, np.nanargmax)
_register_nan_extreme("min", np.nanmin, np.fmin, np.nanargmin)
