"""Running sums, products and extremes. Along a sharded axis, ranks exchange only their blocks' totals."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import REDUCERS, as_dtype, identity, working_dtype
from shardwise.errors import ArgumentError
from shardwise.layout import Shape, normalize_axis, resized
from shardwise.ops.creation import stated_dtype
from shardwise.ops.elementwise.gradients import masked
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.reductions.basic import selected
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import Function, declare
from shardwise.runtime.moves import moved
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor


def _total(x: Array, reduction: str, axis: int, dtype: np.dtype) -> Array:
    if not x.shape[axis]:
        shape = resized(x.shape, axis, 1)
        return array_module(x).full(shape, identity(reduction, dtype), dtype)
    options = {"dtype": dtype} if reduction in ("sum", "prod") else {}
    return getattr(x, reduction)(axis=axis, keepdims=True, **options).astype(dtype, copy=False)


def _by_doubling(ufunc: np.ufunc, x: Array, *, axis: int, dtype: np.dtype, out: Array) -> Array:
    """`ufunc.accumulate`, which CuPy has only for sums and products."""
    out[...] = x
    along, reach = out.swapaxes(0, axis), 1
    while reach < len(along):
        along[reach:] = ufunc(along[:-reach], along[reach:])
        reach *= 2
    return out


def _totals_signature(x: Shape, *, axis: int, parts: int, **_: Any) -> Signature:
    return Signature.along([x], (), resized(x, axis, parts))


@declare("block_totals", _totals_signature, dtype=stated_dtype)
def _block_totals(x: Array, *, reduction: str, axis: int, parts: int, dtype: np.dtype) -> Array:
    """One entry for each of the axis's `parts` blocks. The caller pins the layout that has that many."""
    return _total(x, reduction, axis, dtype)


def _scan_op(name: str, reduction: str, gradient: Callable[..., Any] | None, saves: Any) -> Function:
    def signature(x: Shape, totals: Shape | None = None, *, axis: int = 0, **_: Any) -> Signature:
        axes = tuple(range(len(x)))
        across = tuple(None if a == normalize_axis(axis, len(x)) else a for a in axes)
        if totals is None:
            return Signature((across, None), (across,), (x,), linear=((0,),) * (reduction == "sum"))
        return Signature((axes, across), (axes,), (x,))

    def kernel(x: Array, totals: Any, *, axis: int, reverse: bool, dtype: np.dtype, site: Site) -> Array:
        xp, result = array_module(x), buffers.empty_like(x, dtype=dtype)
        if not x.size:
            return result
        ufunc = REDUCERS[reduction]
        run: Any = ufunc.accumulate if xp is np else getattr(xp, name, partial(_by_doubling, ufunc))
        if reverse:
            result[...] = xp.flip(run(xp.flip(x, axis), axis=axis, dtype=dtype), axis)
        else:
            run(x, axis=axis, dtype=dtype, out=result)
        if totals is not None:
            layout = site.inputs[0].attr
            mine = layout.mesh.index(site.rank, layout.dims_mapping[axis])
            earlier = totals[(slice(None),) * axis + (slice(mine + 1, None) if reverse else slice(mine),)]
            if earlier.size:
                ufunc(result, _total(earlier, reduction, axis, dtype), out=result)
        return result

    return Function(name, signature, kernel, dtype=stated_dtype, gradient=gradient, saves=saves)


def _cumsum_gradient(g: DistTensor, *_: Any, axis: int, reverse: bool, **__: Any) -> tuple[Any, None]:
    return _scan("sum", g, axis, g.dtype, not reverse), None


def _cumprod_gradient(g: DistTensor, out: DistTensor, x: DistTensor, _: Any, axis: int, **__: Any) -> Any:
    """Before the first zero, divide it out; at it, take the products without it; after it, nothing."""
    zeros = _scan("sum", x == 0, axis, np.dtype(np.intp))
    first = (zeros == 1) & (x == 0)
    before = masked(_scan("sum", g * out, axis, g.dtype, True), zeros == 0) / (x + (x == 0))
    at = _scan("sum", g * _scan("prod", x + first, axis, g.dtype), axis, g.dtype, True)
    return before + masked(at, first), None


_OPS = {
    "sum": _scan_op("cumsum", "sum", _cumsum_gradient, ()),
    "prod": _scan_op("cumprod", "prod", _cumprod_gradient, (0, "out")),
    "max": _scan_op("cummax", "max", None, ()),
    "min": _scan_op("cummin", "min", None, ()),
}


def _scan(reduction: str, x: DistTensor, axis: int, dtype: np.dtype, reverse: bool = False) -> DistTensor:
    op, working = _OPS[reduction], working_dtype(dtype)
    layout, totals = x.dist_attr.reduced(), None
    parts = layout.part_count(axis)
    # With no more elements than blocks, the totals would be the whole input.
    if not 1 < parts < x.shape[axis]:
        return astype(op(x, None, axis=axis, reverse=reverse, dtype=working), dtype)
    totals = _block_totals(x, layout=layout, reduction=reduction, axis=axis, parts=parts, dtype=working)
    across = layout.with_mapping(() if a == axis else dims for a, dims in enumerate(layout.dims_mapping))
    totals = moved(totals.detach(), across, op.name)
    return astype(op(x, totals, layout=layout, axis=axis, reverse=reverse, dtype=working), dtype)


def _register(reduction: str, classic: Any = None, skipping_nan: Any = None, standard: Any = None) -> None:
    def along(a: DistTensor, axis: Any = None, dtype: Any = None) -> DistTensor:
        if axis is None or not a.ndim:
            a, axis = a if a.ndim == 1 else a.ravel(), axis or 0
        if dtype is None:
            dtype = REDUCERS[reduction].accumulate(np.empty(0, a.dtype)).dtype
        return _scan(reduction, a, normalize_axis(axis, a.ndim), as_dtype(dtype))

    def accumulate(array: DistTensor, axis: Any = 0, dtype: Any = None) -> DistTensor:
        return along(array, normalize_axis(axis, array.ndim), dtype)

    def without_nan(a: DistTensor, axis: Any = None, dtype: Any = None) -> DistTensor:
        return along(selected(a, a == a, identity(reduction, a.dtype)), axis, dtype)

    def cumulative(
        x: DistTensor, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and x.ndim > 1:
            raise ArgumentError(f"{standard.__name__} needs an axis for a tensor with more than one")
        result, axis = along(x, axis, dtype), axis or 0
        if not include_initial:
            return result
        widths = [(int(a == axis % result.ndim), 0) for a in range(result.ndim)]
        return np.pad(result, widths, constant_values=identity(reduction, result.dtype))

    implements((REDUCERS[reduction], "accumulate"))(accumulate)
    for function, handler in ((classic, along), (skipping_nan, without_nan), (standard, cumulative)):
        if function is not None:
            implements(function)(handler)


_register("sum", np.cumsum, np.nancumsum, getattr(np, "cumulative_sum", None))
_register("prod", np.cumprod, np.nancumprod, getattr(np, "cumulative_prod", None))
_register("max")
_register("min")
