"""New arrays. Of a large one, each rank computes only its own part."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError
from shardwise.layout import DistAttr, Shape
from shardwise.numpy.arrays import Distributed, Scalar, Small, as_laid_out, from_numpy
from shardwise.numpy.dispatch import (
    Operands,
    call_function,
    holds_tensors,
    overrides,
    product_size,
    split_factor,
)
from shardwise.numpy.views import Order, order_of
from shardwise.ops import creation
from shardwise.ops.elementwise.ufuncs import astype, require_cast
from shardwise.ops.placement import is_held, is_large, split_axis, split_layout, world_mesh
from shardwise.runtime.operands import SCALAR_TYPES
from shardwise.runtime.registry import HANDLERS
from shardwise.runtime.tensor import DistTensor


def as_lengths(shape: Any) -> Shape:
    return tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))


def _number(value: Any) -> Any:
    return value._number() if type(value) is Scalar else value


def _order(order: Any, ndim: int, like: Any = None) -> Order | None:
    """The axes for one of NumPy's letters. None stands for C's order."""
    order = (order or ("C" if like is None else "K")).upper()
    if order not in (("C", "F") if like is None else ("C", "F", "A", "K")):
        raise ArgumentError(f"order is 'C' or 'F', or for a copy also 'A' or 'K', not {order!r}")
    if order == "F" or (order == "A" and like.flags.f_contiguous and not like.flags.c_contiguous):
        return tuple(range(ndim))[::-1]
    return order_of(like) if order == "K" and like.ndim == ndim and not like.flags.c_contiguous else None


def _filled(shape: Shape, value: Any, dtype: Any, layout: DistAttr | None = None, **options: Any) -> Any:
    """The tensor of a value that broadcasts."""
    (value,) = Operands((array(value) if holds_tensors(value) else value,), {}).args
    layout = layout or split_layout(shape, value.mesh if type(value) is DistTensor else None)
    return creation.full(shape, value, layout.mesh, layout, dtype=dtype, **options)


@overrides(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", **_: Any) -> Any:
    shape = as_lengths(shape)
    dtype = np.dtype(asarray(fill_value).dtype if dtype is None else dtype)
    if fill_value is None or not is_large(shape, dtype):
        return Operands((shape, fill_value, dtype, order), {}).call_on_whole(np.full)
    return as_laid_out(_filled(shape, fill_value, dtype), _order(order, len(shape)))


def _filling(function: Any, value: int) -> Callable[..., Any]:
    def override(shape: Any, dtype: Any = None, order: Any = "C", **_: Any) -> Any:
        shape, dtype = as_lengths(shape), np.dtype(dtype)
        if is_large(shape, dtype):
            return full(shape, value, dtype, order)
        return Operands((shape, dtype, order), {}).call(function)

    return override


overrides(np.zeros)(zeros := _filling(np.zeros, 0))
overrides(np.ones)(_filling(np.ones, 1))
# Whatever was in memory would differ between replicas.
overrides(np.empty)(zeros)


@overrides(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    **_: Any,
) -> Any:
    a = a if isinstance(a, np.ndarray) else asarray(a)
    dtype, shape = (
        np.dtype(a.dtype if dtype is None else dtype),
        a.shape if shape is None else as_lengths(shape),
    )
    is_ours = type(a) in (Small, np.ndarray, Distributed)
    if type(a) is Distributed and shape == a.shape and is_held(dtype):
        spec = a._spec()
        tensor = _filled(shape, fill_value, dtype, spec.attr.reduced(), device=spec.device)
    elif is_ours and is_large(shape, dtype):
        tensor = _filled(shape, fill_value, dtype)
    elif type(a) is Distributed:
        return full(shape, fill_value, dtype)
    else:
        return Operands((a, fill_value, dtype, order, subok, shape), {}).call_on_whole(np.full_like)
    return as_laid_out(tensor, _order(order, len(shape), a))


def _filling_like(make: Any) -> Callable[..., Any]:
    def override(a: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
        a = a if isinstance(a, np.ndarray) else asarray(a)
        return full_like(a, make((), a.dtype if dtype is None else dtype)[()], dtype, *args, **options)

    return override


overrides(np.zeros_like, np.empty_like)(zeros_like := _filling_like(np.zeros))
overrides(np.ones_like)(_filling_like(np.ones))


@overrides(np.array)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    **options: Any,
) -> Any:
    a = object
    if type(a) is DistTensor or type(a) is Scalar:
        a = as_laid_out(a if type(a) is DistTensor else a._read())
    elif type(a) in (list, tuple) and holds_tensors(a):
        parts = [asarray(part) for part in a]
        a = asarray(call_function(np.stack, (parts,), {}))
    if type(a) is Distributed:
        a = _converted(a, a.dtype if dtype is None else np.dtype(dtype), order, copy)
        return a[(None,) * (ndmin - a.ndim)] if ndmin > a.ndim else a

    options |= {"order": order, "subok": subok, "ndmin": ndmin}
    if isinstance(a, np.ndarray) and type(a) is not Small and not subok and copy is not False:
        # Our copy of a large array holds only this rank's part, so a memmap is never read whole.
        if is_large(a.shape, a.dtype):
            return array(from_numpy(np.asarray(a)), dtype, copy=None, **options)
        if (same := np.array(a, dtype, copy=copy, **options)) is a:
            return same.view(Small)
    return Operands((a, dtype), {"copy": copy, **options}).call(np.array)


def _converted(a: Distributed, dtype: np.dtype, order: Any, copy: bool | None) -> Any:
    wanted = (order or "K").upper()
    if not copy and dtype == a.dtype and (wanted in "KA" or a._chain().is_contiguous(wanted)):
        return a
    if copy is False:
        raise ArgumentError("Unable to avoid copy while creating an array as requested.")
    if not is_held(dtype):
        return Operands((a, dtype), {}).call_on_whole(np.array)
    return as_laid_out(astype(a._read(), dtype), _order(wanted, a.ndim, a))


@overrides(np.asarray)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None, **_: Any) -> Any:
    return array(a, dtype, copy=copy, order=order)


@overrides(np.asanyarray)
def _asanyarray(a: Any, *args: Any, **options: Any) -> Any:
    is_subclass = isinstance(a, np.ndarray) and type(a) not in (np.ndarray, Small)
    return NotImplemented if is_subclass else asarray(a, *args, **options)


overrides(np.ascontiguousarray)(lambda a, dtype=None, **_: array(a, dtype, copy=None, order="C", ndmin=1))
overrides(np.asfortranarray)(lambda a, dtype=None, **_: array(a, dtype, copy=None, order="F", ndmin=1))
overrides(np.copy)(lambda a, order="K", subok=False: array(a, order=order, subok=subok))


@overrides(np.astype)
def converted(
    x: Any,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
    **_: Any,
) -> Any:
    if type(x) is not Distributed:
        return NotImplemented
    require_cast(x.dtype, np.dtype(dtype), casting, "astype")
    return _converted(x, np.dtype(dtype), order, copy or None)


@overrides(np.arange)
def arange(*bounds: Any, dtype: Any = None, device: Any = None, like: Any = None, **named: Any) -> Any:
    given = dict(zip(("start", "stop", "step", "dtype"), map(_number, bounds), strict=False), **named)
    dtype = given.pop("dtype", dtype)
    start, stop, step = given.get("start", 0), given.get("stop"), given.get("step")
    start, stop = (0, start) if stop is None else (start, stop)
    numbers = (start, stop, 1 if step is None else step)
    if all(isinstance(x, int | float | np.integer | np.floating) and math.isfinite(x) for x in numbers):
        length = math.ceil((float(stop) - float(start)) / numbers[2]) if numbers[2] else 0
        if is_large((length,), np.dtype(dtype)):
            return as_laid_out(creation.arange(*numbers, world_mesh(), split_layout((length,)), dtype=dtype))
    return Operands(map(_number, bounds[:3]), {**named, "dtype": dtype}).call_on_whole(np.arange)


@overrides(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    device: Any = None,
) -> Any:
    start, stop, shape = _number(start), _number(stop), (operator.index(num),)
    if not SCALAR_TYPES.issuperset((type(start), type(stop))) or not is_large(shape, np.dtype(dtype)):
        return Operands((start, stop, shape[0], endpoint, retstep, dtype, axis), {}).call_on_whole(
            np.linspace
        )
    layout = split_layout(shape)
    values = as_laid_out(
        creation.linspace(start, stop, *shape, layout.mesh, layout, endpoint=endpoint, dtype=dtype)
    )
    steps = shape[0] - bool(endpoint)
    return (values, np.subtract(stop, start) / steps if steps else np.nan) if retstep else values


@overrides(np.logspace)
def _logspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if np.ndim(base):
        return NotImplemented
    values = np.power(base, linspace(start, stop, num, endpoint, axis=axis))
    return values if dtype is None else values.astype(dtype)


@overrides(np.eye)
def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: Any = "C", **_: Any) -> Any:
    shape = as_lengths((N, N if M is None else M))
    if not is_large(shape, np.dtype(dtype)):
        return Operands((*shape, k, dtype, order), {}).call_on_whole(np.eye)
    tensor = creation.eye(*shape, operator.index(k), world_mesh(), split_layout(shape), dtype=dtype)
    return as_laid_out(tensor, _order(order, 2))


overrides(np.identity)(lambda n, dtype=None, **_: _eye(n, dtype=dtype))


@overrides(np.tri)
def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, **_: Any) -> Any:
    shape = as_lengths((N, N if M is None else M))
    return np.tril(full(shape, 1, dtype), k) if is_large(shape, np.dtype(dtype)) else NotImplemented


def _along(vector: Any, axis: int, ndim: int) -> Any:
    return vector.reshape([-1 if i == axis else 1 for i in range(ndim)])


@overrides(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    vectors = [asarray(x).ravel() for x in xi]
    if indexing not in ("xy", "ij") or not all(x.size and is_held(x.dtype) for x in vectors):
        return NotImplemented
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [_along(x, axis, len(xi)) for x, axis in zip(vectors, axes, strict=True)]
    shape = np.broadcast_shapes(*(line.shape for line in lines))
    if sparse:
        return tuple(line.copy() if copy else line for line in lines)
    if not copy and not any(is_large(shape, line.dtype) for line in lines):
        return NotImplemented
    return tuple(full(shape, line) for line in lines)


def _stacked_grids(lines: list[Any], dtype: np.dtype) -> Any:
    """An array whose row i holds `lines[i]` along axis i, and is split as that grid alone would be."""
    shape = tuple(map(len, lines))
    layout = split_layout((len(shape), *shape), axis=1 + split_axis(shape, world_mesh().size()))
    grids = as_laid_out(_filled((len(shape), *shape), 0, dtype, layout))
    for axis, line in enumerate(lines):
        grids[axis] = _along(line, axis, len(shape))
    return grids


@overrides(np.indices)
def _indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    shape = as_lengths(dimensions)
    if sparse or not is_large(shape, np.dtype(dtype)):
        return NotImplemented
    return _stacked_grids([arange(length, dtype=dtype) for length in shape], np.dtype(dtype))


@overrides(np.fromfunction)
def _fromfunction(function: Any, shape: Any, *, dtype: Any = float, like: Any = None, **options: Any) -> Any:
    shape = as_lengths(shape)
    lines = [arange(length, dtype=dtype) for length in shape]
    if 0 in shape:
        return NotImplemented
    return function(*(full(shape, _along(x, axis, len(shape))) for axis, x in enumerate(lines)), **options)


class Grid:
    """`mgrid` and `ogrid`."""

    def __init__(self, sparse: bool) -> None:
        self.sparse = sparse

    def __getitem__(self, key: Any) -> Any:
        if type(key) is not tuple:
            return from_numpy(np.ogrid[key])
        lines = np.ogrid[key]
        if self.sparse:
            return tuple(map(from_numpy, lines))
        if not is_large(tuple(line.size for line in lines), lines[0].dtype):
            return from_numpy(np.mgrid[key])
        return _stacked_grids([line.ravel() for line in lines], lines[0].dtype)


class Joiner:
    """`r_` and `c_`."""

    def __init__(self, joiner: Any, join: Any) -> None:
        self._joiner, self._join = joiner, join

    def __getitem__(self, key: Any) -> Any:
        entries = key if type(key) is tuple else (key,)
        if not holds_tensors(entries) or any(isinstance(entry, str) for entry in entries):
            return Operands((entries,), {}).call_on_whole(self._joiner.__getitem__)
        parts = [
            np.r_[e] if type(e) is slice else e if type(e) in SCALAR_TYPES else asarray(e) for e in entries
        ]
        dtype = call_function(np.result_type, parts, {})
        parts = [array(part, dtype, copy=None, ndmin=1) for part in parts]
        return call_function(self._join, (parts,), {})


@overrides(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    a, counts = asarray(A), as_lengths(reps)
    if type(a) is not Small or not is_large((a.size, *counts), a.dtype):
        return NotImplemented
    ndim = max(a.ndim, len(counts))
    lengths, counts = (1,) * (ndim - a.ndim) + a.shape, (1,) * (ndim - len(counts)) + counts
    pairs = list(zip(counts, lengths, strict=True))
    tiles = _filled(sum(pairs, ()), a.reshape([n for length in lengths for n in (1, length)]), a.dtype)
    return as_laid_out(tiles.reshape([count * length for count, length in pairs]))


def _growing(function: Any, size_of_result: Callable[..., int]) -> None:
    """Small arguments can give a large result. The first is then split, and so the result is."""

    def override(*args: Any, **options: Any) -> Any:
        if len(args) < 2 or "out" in options or function not in HANDLERS or holds_tensors(args):
            return NotImplemented
        a, b = np.asarray(args[0]), np.asarray(args[1])
        first = split_factor(a, size_of_result(a, b), a.dtype) if is_held(b.dtype) else None
        return NotImplemented if first is None else call_function(function, (first, *args[1:]), options)

    overrides(function)(override)


_growing(np.outer, lambda a, b: a.size * b.size)
_growing(np.kron, lambda a, b: a.size * b.size)
_growing(np.dot, lambda a, b: product_size(a.shape, b.shape))
_growing(np.repeat, lambda a, repeats: int(a.size * repeats.mean()) if repeats.size else 0)
