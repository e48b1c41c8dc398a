"""Activations, dropout and the softmax family. Along a sharded axis, only maxima and sums travel."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from shardwise.backend.devices import Array
from shardwise.backend.dtypes import is_float, working_dtype
from shardwise.errors import ArgumentError, DTypeError
from shardwise.kernels.reference import activations
from shardwise.layout import Shape, normalize_axes, normalize_axis
from shardwise.ops import random
from shardwise.ops.elementwise.ufuncs import astype, elementwise
from shardwise.rules import Signature
from shardwise.runtime.dispatch import Function, declare
from shardwise.runtime.moves import reduced
from shardwise.runtime.op import like_first
from shardwise.runtime.tensor import DistTensor


def as_real(x: Any, name: str) -> DistTensor:
    if not isinstance(x, DistTensor):
        raise DTypeError(f"{name} takes a DistTensor, not {type(x).__name__}; make one with sw.shard_tensor")
    if x.dtype.kind == "c":
        raise DTypeError(f"{name} is defined for real numbers, not {x.dtype}")
    return x


def as_float(x: Any, name: str) -> DistTensor:
    """Integers and bools compute in float64."""
    return x if is_float(as_real(x, name).dtype) else astype(x, np.float64)


def _activation(
    name: str, kernel: Callable[..., Any], slope: Callable[..., Any], signature: Any, saves: int | str
) -> Function:
    """An op of one input, whose gradient is the kernel `slope` of what it saves and the output's gradient."""
    backward = Function(f"{name}_grad", signature(linear=((1,),)), slope, dtype=like_first)

    def gradient(g: DistTensor, out: Any, x: Any, **attrs: Any) -> tuple[DistTensor]:
        return (backward(out if saves == "out" else x, g, **attrs),)

    return Function(name, signature(), kernel, gradient=gradient, saves=(saves,), dtype=like_first)


def _along_axis(**fields: Any) -> Callable[..., Signature]:
    def signature(*shapes: Shape, axis: int = -1) -> Signature:
        return Signature.along(shapes, [normalize_axis(axis, len(shapes[0]))], **fields)

    return signature


_gelu = _activation("gelu", activations.gelu, activations.gelu_gradient, elementwise, 0)
_silu = _activation("silu", activations.silu, activations.silu_gradient, elementwise, 0)
_sigmoid = _activation("sigmoid", activations.sigmoid, activations.sigmoid_gradient, elementwise, 0)
_relu = _activation("relu", activations.relu, activations.relu_gradient, elementwise, "out")
_softmax = _activation("softmax", activations.softmax, activations.softmax_gradient, _along_axis, "out")
_log_softmax = _activation(
    "log_softmax", activations.log_softmax, activations.log_softmax_gradient, _along_axis, "out"
)


def gelu(x: DistTensor, *, approximate: bool = False) -> DistTensor:
    """x times the normal distribution function of x; with `approximate`, the tanh form that GPT-2 uses."""
    if not isinstance(approximate, bool | np.bool_):
        raise ArgumentError(f"gelu: approximate is True (the tanh form) or False, not {approximate!r}")
    return _gelu(as_float(x, "gelu"), approximate=bool(approximate))


def silu(x: DistTensor) -> DistTensor:
    """x * sigmoid(x)."""
    return _silu(as_float(x, "silu"))


def sigmoid(x: DistTensor) -> DistTensor:
    """1 / (1 + exp(-x))."""
    return _sigmoid(as_float(x, "sigmoid"))


def relu(x: DistTensor) -> DistTensor:
    """max(x, 0). The gradient at 0 is 0."""
    return _relu(as_real(x, "relu"))


def _peak_signature(x: Shape, *, axis: tuple[int, ...]) -> Signature:
    axes = tuple(range(len(x)))
    kept = tuple(None if a in axis else a for a in axes)
    return Signature((axes,), (kept,), (tuple(1 if a in axis else x[a] for a in axes),), reduction="max")


_peak = Function("softmax_peak", _peak_signature, activations.peak, dtype=like_first, saves=())


@declare("logsumexp_shift", elementwise(), dtype=like_first)
def _finite_shift(peak: Array) -> Array:
    """Subtracting an infinite peak would turn a sum that is infinite into NaN."""
    return np.minimum(peak, np.finfo(peak.dtype).max)


def _wide_with_peak(x: DistTensor, axes: tuple[int, ...], name: str) -> tuple[DistTensor, DistTensor]:
    wide = astype(x, working_dtype(x.dtype))
    return wide, reduced(_peak(wide, axis=axes).detach(), name)


def _is_local(x: DistTensor, axes: tuple[int, ...]) -> bool:
    return len(axes) == 1 and x.dist_attr.part_count(axes[0]) == 1


def softmax(x: DistTensor, axis: Any = -1) -> DistTensor:
    """exp(x), scaled to sum to one along `axis`: one axis, several, or all (None)."""
    x = as_float(x, "softmax")
    axes = normalize_axes(axis, x.ndim)
    if _is_local(x, axes):
        return _softmax(x, axis=axes[0])
    wide, peak = _wide_with_peak(x, axes, "softmax")
    exps: Any = np.exp(wide - peak)
    return astype(exps / reduced(exps.sum(axes, keepdims=True), "softmax"), x.dtype)


def log_softmax(x: DistTensor, axis: Any = -1) -> DistTensor:
    """log(softmax(x)), without the underflow of computing it so."""
    x = as_float(x, "log_softmax")
    axes = normalize_axes(axis, x.ndim)
    if _is_local(x, axes):
        return _log_softmax(x, axis=axes[0])
    wide, peak = _wide_with_peak(x, axes, "log_softmax")
    shifted = wide - peak
    total = reduced(np.exp(shifted).sum(axes, keepdims=True), "log_softmax")
    return astype(shifted - np.log(total), x.dtype)


def logsumexp(x: DistTensor, axis: Any = None, *, keepdims: bool = False) -> DistTensor:
    """log(sum(exp(x))) along `axis`, without overflow."""
    x = as_float(x, "logsumexp")
    axes = normalize_axes(axis, x.ndim)
    wide, peak = _wide_with_peak(x, axes, "logsumexp")
    shift = _finite_shift(peak)
    with np.errstate(divide="ignore", over="ignore"):
        result = np.log(reduced(np.exp(wide - shift).sum(axes, keepdims=True), "logsumexp")) + shift
    return astype(result if keepdims else result.sum(axes), x.dtype)


_dropout: Function = Function(
    "dropout",
    elementwise(linear=((0,),)),
    activations.drop,
    gradient=lambda g, _, __, keep, scale: (_dropout(g, keep, scale), None, None),
    saves=(1,),
    dtype=like_first,
)


def check_dropout(p: Any, rng: Any, name: str) -> None:
    if not isinstance(p, Real) or not 0 <= float(p) <= 1:
        raise ArgumentError(f"{name}: the probability of dropping lies between 0 and 1, but got {p!r}")
    if p and not isinstance(rng, random.Generator):
        raise ArgumentError(f"{name}: dropping needs rng=sw.random.default_rng(seed), but got {rng!r}")


def dropout(x: DistTensor, p: float, *, rng: Any = None) -> DistTensor:
    """Zero each element with probability `p`, and divide the rest by 1 - p.

    `rng` comes from `sw.random.default_rng`. One seed drops the same elements on any mesh and layout.
    """
    x = as_float(x, "dropout")
    check_dropout(p, rng, "dropout")
    if not p:
        return x.copy()
    return _dropout(x, random.bernoulli_like(rng, x, 1 - float(p)), 1 / (1 - float(p)) if p < 1 else 0.0)
