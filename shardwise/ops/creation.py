"""Tensors that are made in place: each rank computes its own block, and none builds the whole."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, module_for
from shardwise.backend.dtypes import as_dtype, is_inexact, working_dtype
from shardwise.errors import ArgumentError, DTypeError, RangeError, ShapeError
from shardwise.layout import PlacementsLike, ProcessMesh, Shape, TensorSpec, as_attr, as_shape
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import Function, declare
from shardwise.runtime.moves import moved
from shardwise.runtime.operands import SCALAR_TYPES, replicated
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor


def creation_signature(*parameters: Shape | None, shape: Shape, **_: Any) -> Signature:
    """For an op that can compute any block of `shape` from a few replicated parameters."""
    whole = tuple(None if parameter is None else (None,) * len(parameter) for parameter in parameters)
    return Signature(whole, (tuple(range(len(shape))),), (shape,))


def stated_dtype(*_: Any, dtype: np.dtype, **__: Any) -> np.dtype:
    return dtype


def create(
    op: Function,
    parameters: tuple[Any, ...],
    shape: Any,
    mesh: ProcessMesh,
    placements: PlacementsLike = None,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
    **attrs: Any,
) -> DistTensor:
    """Call an op that has `creation_signature`. Its kernel gets `shape`, `dtype` and `device` as options."""
    shape, device = as_shape(shape), device or "cpu"
    layout = as_attr(placements, mesh, len(shape))
    made = op(
        *parameters, layout=layout.reduced(), shape=shape, dtype=as_dtype(dtype), device=device, **attrs
    )
    made = moved(made, layout, op.name)
    if requires_grad:
        made.requires_grad = True
    return made


def split_at_mesh(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """For calls of the form f(NumPy's arguments..., mesh, placements): the last two move into `options`."""
    count = next((i for i, value in enumerate(arguments) if isinstance(value, ProcessMesh)), len(arguments))
    where = dict(zip(("mesh", "placements"), arguments[count:], strict=False))
    if len(arguments) > count + 2 or set(where) & set(options) or "mesh" not in {*where, *options}:
        raise ArgumentError(f"call it as {name}(..., mesh, placements), with further options by keyword")
    options.update(where)
    return arguments[:count]


def _full_signature(value: Shape, *, shape: Shape, **_: Any) -> Signature:
    both = Signature.elementwise((value, shape))
    if both.shapes != (shape,):
        raise ShapeError(f"a fill value of shape {value} does not broadcast to shape {shape}")
    return replace(both, inputs=both.inputs[:1])


@declare("full", _full_signature, dtype=stated_dtype, gradient=lambda g, *_, **__: (g,), saves=())
def _full(value: Any, *, shape: Shape, dtype: np.dtype, device: str, site: Site) -> Array:
    block = buffers.empty(site.shape, dtype, device)
    block[...] = value
    return block


def full(
    shape: Any,
    fill_value: Any,
    mesh: ProcessMesh,
    placements: PlacementsLike = None,
    *,
    dtype: Any = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> DistTensor:
    """A tensor of `fill_value`: a number, or an array that broadcasts to `shape`."""
    if fill_value is None or isinstance(fill_value, ProcessMesh):
        raise DTypeError(f"full(shape, fill_value, mesh) fills with numbers, not {fill_value!r}")
    if type(fill_value) in SCALAR_TYPES:
        dtype = as_dtype(np.asarray(fill_value).dtype if dtype is None else dtype)
        # Converted here, so that ranks which hold nothing raise too.
        try:
            fill_value = np.full((), fill_value, dtype)[()]
        except OverflowError as error:
            raise RangeError(f"full: {error}") from None
    else:
        if not isinstance(fill_value, DistTensor):
            fill_value = replicated(fill_value, as_attr(None, mesh, 0).mesh, device or "cpu")
        dtype, device = fill_value.dtype if dtype is None else dtype, fill_value.device
    return create(_full, (fill_value,), shape, mesh, placements, dtype, device, requires_grad)


def zeros(
    shape: Any, mesh: ProcessMesh, placements: PlacementsLike = None, *, dtype: Any = float, **options: Any
) -> DistTensor:
    """A tensor of zeros. `options` are `requires_grad` and `device`."""
    return full(shape, 0, mesh, placements, dtype=float if dtype is None else dtype, **options)


def ones(
    shape: Any, mesh: ProcessMesh, placements: PlacementsLike = None, *, dtype: Any = float, **options: Any
) -> DistTensor:
    """A tensor of ones. `options` are `requires_grad` and `device`."""
    return full(shape, 1, mesh, placements, dtype=float if dtype is None else dtype, **options)


@implements(np.full_like)
def _full_like(
    a: DistTensor, fill_value: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> DistTensor:
    shape = a.shape if shape is None else as_shape(shape)
    layout = a.dist_attr.reduced() if len(shape) == a.ndim else None
    dtype = a.dtype if dtype is None else dtype
    return full(shape, fill_value, a.mesh, layout, dtype=dtype, device=a.device)


def _filling_with(value: int) -> Callable[..., DistTensor]:
    def handler(
        a: DistTensor, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
    ) -> DistTensor:
        return _full_like(a, value, dtype, shape=shape)

    return handler


implements(np.zeros_like, np.empty_like)(_filling_with(0))
implements(np.ones_like)(_filling_with(1))


def zeros_for(like: TensorSpec | DistTensor, dtype: Any = None) -> DistTensor:
    """Zeros with the shards of a tensor or spec, as a gradient starts out."""
    return zeros(
        like.shape, like.mesh, like.dist_attr.reduced(), dtype=dtype or like.dtype, device=like.device
    )


@declare("arange", creation_signature, dtype=stated_dtype)
def _arange(start: Any, step: Any, *, shape: Shape, dtype: np.dtype, device: str, site: Site) -> Array:
    # As NumPy does it: the step is the difference of the first two elements, once they have the dtype.
    first, second = np.array([start, start + step if shape[0] > 1 else start]).astype(dtype)
    working = np.dtype(np.int8) if dtype.kind == "b" else working_dtype(dtype)
    first, second = np.array([first], working), np.array([second], working)
    index = module_for(device).arange(site.box[0].start, site.box[0].stop).astype(working)
    values = first[0] + index * (second - first)[0]
    if 1 in site.box[0]:
        values[1 - site.box[0].start] = second[0]
    return values.astype(dtype, copy=False)


def _bound(name: str, arguments: tuple[Any, ...], options: dict[str, Any], **defaults: Any) -> list[Any]:
    """The values of NumPy's parameters `defaults`. `options` is left with those of `create`."""
    leading = split_at_mesh(name, arguments, options)
    given = dict(zip(defaults, leading, strict=False))
    values = [given[key] if key in given else options.pop(key, default) for key, default in defaults.items()]
    unknown = set(options) - {"mesh", "placements", "dtype", "device", "requires_grad"}
    if unknown or len(leading) > len(defaults):
        raise ArgumentError(f"call it as {name}({', '.join(defaults)}, mesh, placements, dtype=...)")
    return [value[()] if isinstance(value, np.ndarray) else value for value in values]


def _require_numbers(name: str, *values: Any) -> None:
    if any(value is None or type(value) not in SCALAR_TYPES for value in values):
        raise DTypeError(f"{name} takes plain numbers ahead of the mesh, not {values}")


def arange(*arguments: Any, **options: Any) -> DistTensor:
    """arange([start,] stop[, step], mesh, placements=None, dtype=None): NumPy's `arange` on a mesh."""
    start, stop, step = _bound("arange", arguments, options, start=None, stop=None, step=1)
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    _require_numbers("arange", start, stop, step)
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise ArgumentError(f"arange needs finite numbers and a step other than 0, not {start, stop, step}")
    numbers = (start, stop, step)
    exact = all(isinstance(number, int | np.integer) for number in numbers)
    length = len(range(start, stop, step)) if exact else max(0, math.ceil((stop - start) / step))
    if options.get("dtype") is None:
        options["dtype"] = np.result_type(np.int64, *(np.asarray(number).dtype for number in numbers))
    return create(_arange, (start, step), length, **options)


@declare("linspace", creation_signature, dtype=stated_dtype)
def _linspace(
    start: Any, stop: Any, *, endpoint: bool, shape: Shape, dtype: np.dtype, device: str, site: Site
) -> Array:
    xp, (held,), steps = module_for(device), site.box, max(shape[0] - endpoint, 1)
    index, step = xp.arange(held.start, held.stop).astype(start.dtype), (stop - start) / steps
    # The order of operations is NumPy's, which divides first only where the step underflows.
    values = (index * step if step else index / steps * (stop - start)) + start
    if endpoint and shape[0] > 1 and shape[0] - 1 in held:
        values[-1] = stop
    return (xp.floor(values) if dtype.kind in "iu" else values).astype(dtype, copy=False)


def linspace(*arguments: Any, endpoint: bool = True, **options: Any) -> DistTensor:
    """linspace(start, stop[, num], mesh, placements=None, endpoint=True, dtype=None), as in NumPy."""
    start, stop, num = _bound("linspace", arguments, options, start=None, stop=None, num=50)
    _require_numbers("linspace", start, stop, num)
    working = np.result_type(start, stop)
    number = working.type if is_inexact(working) else np.float64
    if options.get("dtype") is None:
        options["dtype"] = number
    return create(_linspace, (number(start), number(stop)), num, endpoint=bool(endpoint), **options)


@declare("eye", creation_signature, dtype=stated_dtype)
def _eye(k: int, *, shape: Shape, dtype: np.dtype, device: str, site: Site) -> Array:
    rows, columns = site.box
    shift = max(-len(rows), min(len(columns), k + rows.start - columns.start))
    return module_for(device).eye(len(rows), len(columns), shift, dtype)


def eye(*arguments: Any, **options: Any) -> DistTensor:
    """eye(N[, M[, k]], mesh, placements=None, dtype=float): ones on diagonal k, zeros elsewhere."""
    rows, columns, k = _bound("eye", arguments, options, N=None, M=None, k=0)
    if not isinstance(k, int | np.integer):
        raise DTypeError(f"eye: the diagonal k is an integer, not {k!r}")
    return create(_eye, (int(k),), (rows, rows if columns is None else columns), **options)
