"""Layer norm and RMS norm. Over a sharded axis, only each row's sums travel."""

from __future__ import annotations

import math
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from shardwise.backend.devices import Array
from shardwise.backend.dtypes import is_float, working_dtype
from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.kernels.reference import norms
from shardwise.layout import Shape, TensorSpec, normalize_axis
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.nn.activations import as_float
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.cost import Cost
from shardwise.runtime.dispatch import Function, declare
from shardwise.runtime.moves import reduced
from shardwise.runtime.op import promoted
from shardwise.runtime.operands import lift
from shardwise.runtime.tensor import DistTensor


def _whole(shape: Shape | None) -> tuple[None, ...] | None:
    return None if shape is None else (None,) * len(shape)


def _split(x: Shape, axis: int, *parameters: Shape | None) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """The factors of the axes before `axis`, and those of all of x."""
    axis = normalize_axis(axis, len(x))
    for shape in parameters:
        if shape not in (None, x[axis:], (math.prod(x[axis:]),)):
            raise ShapeError(f"x of shape {x} needs a weight or bias of shape {x[axis:]}, but got {shape}")
    rows = tuple(range(axis))
    return rows, rows + (None,) * (len(x) - axis)


def _layer_norm_signature(
    x: Shape, scale: Shape | None = None, bias: Shape | None = None, *, eps: float = 1e-5, axis: int = -1
) -> Signature:
    rows, axes = _split(x, axis, scale, bias)
    per_row = x[: len(rows)]
    return Signature((axes, _whole(scale), _whole(bias)), (axes, rows, rows), (x, per_row, per_row))


def _rms_norm_signature(
    x: Shape, scale: Shape | None = None, *, eps: float = 1e-6, axis: int = -1
) -> Signature:
    rows, axes = _split(x, axis, scale)
    return Signature((axes, _whole(scale)), (axes, rows), (x, x[: len(rows)]))


def _gradient_signature(
    x: Shape, g: Shape, scale: Shape | None, mean: Shape | None, rstd: Shape, *, axis: int
) -> Signature:
    rows, axes = _split(x, axis)
    flat = (math.prod(x[len(rows) :]),)
    return Signature(
        (axes, axes, _whole(scale), None if mean is None else rows, rows),
        (axes, (None,), (None,)),
        (x, flat, flat),
        linear=((1,),),
        reduced=(frozenset(), frozenset(rows), frozenset(rows)),
    )


@declare("norm_grad", _gradient_signature, dtype=lambda x, *rest, **_: (x.dtype, *[rest[-1].dtype] * 2))
def _norm_gradient(x: Array, g: Array, scale: Array, mean: Array, rstd: Array, *, axis: int) -> Any:
    return norms.normalize_gradient(x, g, scale, mean, rstd, axis=axis)


def _shaped(gradient: DistTensor, parameter: Any) -> DistTensor | None:
    if parameter is None:
        return None
    return gradient if parameter.ndim == 1 else gradient.reshape(parameter.shape)


def _layer_norm_gradient(g: Any, out: Any, x: Any, scale: Any, bias: Any, eps: float, axis: int) -> Any:
    dx, dscale, dbias = _norm_gradient(x, g[0], scale, out[1], out[2], axis=axis)
    return dx, _shaped(dscale, scale), _shaped(dbias, bias)


def _rms_norm_gradient(g: Any, out: Any, x: Any, scale: Any, eps: float, axis: int) -> Any:
    dx, dscale, _ = _norm_gradient(x, g[0], scale, None, out[1], axis=axis)
    return dx, _shaped(dscale, scale)


def _dtypes(*inputs: Any, **_: Any) -> tuple[np.dtype, ...]:
    """Of the result, then of the statistics: one fewer than there are inputs."""
    dtype = promoted(*inputs)
    return (dtype, *[working_dtype(dtype)] * (len(inputs) - 1))


@declare(
    "layer_norm",
    _layer_norm_signature,
    dtype=_dtypes,
    gradient=_layer_norm_gradient,
    saves=(0, 1, "out"),
    cost=Cost(gathers=True),
)
def _layer_norm(x: Array, scale: Array, bias: Array, *, eps: float, axis: int, site: Site) -> Any:
    """The result, the mean and the reciprocal of the standard deviation."""
    return norms.normalize(x, scale, bias, axis=axis, eps=eps, centered=True, dtype=site.outputs[0].dtype)


@declare("rms_norm", _rms_norm_signature, dtype=_dtypes, gradient=_rms_norm_gradient, cost=Cost(gathers=True))
def _rms_norm(x: Array, scale: Array, *, eps: float, axis: int, site: Site) -> Any:
    """The result and the reciprocal of the root mean square."""
    return norms.normalize(x, scale, None, axis=axis, eps=eps, centered=False, dtype=site.outputs[0].dtype)[
        ::2
    ]


@lru_cache(maxsize=256)
def _is_split(x: TensorSpec, axis: int) -> bool:
    layout = x.gathered or x.attr
    return any(layout.part_count(index) > 1 for index in range(axis, x.ndim))


def _normalized(op: Function, operands: tuple[Any, ...], eps: float, axis: int) -> DistTensor:
    x, *parameters = lift(operands, op.name)
    x = as_float(x, op.name)
    axis = normalize_axis(axis, x.ndim)
    if not isinstance(eps, float | Real) or not float(eps) >= 0:
        raise ArgumentError(f"{op.name}: eps is a number that is not negative, but got {eps!r}")
    for parameter in parameters:
        if parameter is not None and not (isinstance(parameter, DistTensor) and is_float(parameter.dtype)):
            raise DTypeError(f"{op.name}: a weight or bias is an array of floats or None, not {parameter!r}")
    if _is_split(x._spec, axis):
        return _across_ranks(op.name, x, parameters, float(eps), axis)
    return op(x, *parameters, eps=float(eps), axis=axis)[0]


def _across_ranks(name: str, x: DistTensor, parameters: list[Any], eps: float, axis: int) -> DistTensor:
    _split(x.shape, axis, *(None if parameter is None else parameter.shape for parameter in parameters))
    dtype = promoted(x.dtype, *(parameter.dtype for parameter in parameters if parameter is not None))
    axes, shape = tuple(range(axis, x.ndim)), x.shape[axis:]
    y = reduced(astype(x, working_dtype(dtype)), name)
    # In float64, no sum or square of float32 numbers overflows or vanishes.
    y = astype(y, np.promote_types(y.dtype, np.float64))
    if name == "layer_norm":
        y = y - reduced(y.mean(axes, keepdims=True), name)
    y = astype(y / np.sqrt(reduced((y * y).mean(axes, keepdims=True), name) + eps), working_dtype(dtype))
    for combine, parameter in zip((np.multiply, np.add), parameters, strict=False):
        if parameter is not None:
            y = combine(y, parameter if parameter.shape == shape else parameter.reshape(shape))
    return astype(y, dtype)


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5, axis: int = -1
) -> DistTensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the axes from `axis` on."""
    return _normalized(_layer_norm, (x, weight, bias), eps, axis)


def rms_norm(x: Any, weight: Any = None, *, eps: float = 1e-6, axis: int = -1) -> DistTensor:
    """x / sqrt(mean(x**2) + eps) * weight, over the axes from `axis` on."""
    return _normalized(_rms_norm, (x, weight), eps, axis)
