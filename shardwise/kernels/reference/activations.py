"""Activations and softmax. 16-bit floats compute in float32."""

from __future__ import annotations

import math

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import working_dtype
from shardwise.kernels.registry import accelerated_in_float32

# The tanh form of GELU is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3).
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


def widened(x: Array) -> Array:
    return x.astype(working_dtype(x.dtype), copy=False)


def _logistic(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _normal_cdf(x: Array) -> Array:
    from scipy.special import ndtr

    return ndtr(x.astype(np.float64) if x.dtype.itemsize > 8 else x)


def _gelu_logit(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return x * (GELU_LINEAR + GELU_CUBIC * x * x)


@accelerated_in_float32
def gelu(x: Array, *, approximate: bool) -> Array:
    wide = widened(x)
    gate = _logistic(_gelu_logit(wide)) if approximate else _normal_cdf(wide)
    return (wide * gate).astype(x.dtype, copy=False)


@accelerated_in_float32
def gelu_gradient(x: Array, g: Array, *, approximate: bool) -> Array:
    wide = widened(x)
    with np.errstate(over="ignore"):
        if approximate:
            logit = _gelu_logit(wide)
            gate = _logistic(logit)
            # In this order, a density of zero meets no overflowed power of x.
            slope = gate * _logistic(-logit) * wide
            slope = GELU_LINEAR * slope + 3 * GELU_CUBIC * slope * wide * wide
        else:
            gate = _normal_cdf(wide)
            slope = wide * NORMAL_PEAK * np.exp(-0.5 * wide * wide)
    return (widened(g) * (gate + slope)).astype(x.dtype, copy=False)


@accelerated_in_float32
def sigmoid(x: Array) -> Array:
    return _logistic(widened(x)).astype(x.dtype, copy=False)


@accelerated_in_float32
def sigmoid_gradient(x: Array, g: Array) -> Array:
    wide = widened(x)
    return (widened(g) * _logistic(wide) * _logistic(-wide)).astype(x.dtype, copy=False)


@accelerated_in_float32
def silu(x: Array) -> Array:
    wide = widened(x)
    return (wide * _logistic(wide)).astype(x.dtype, copy=False)


@accelerated_in_float32
def silu_gradient(x: Array, g: Array) -> Array:
    wide = widened(x)
    return (widened(g) * _logistic(wide) * (1 + wide * _logistic(-wide))).astype(x.dtype, copy=False)


def relu(x: Array) -> Array:
    return np.maximum(x, x.dtype.type(0), out=buffers.empty_like(x))


@accelerated_in_float32
def relu_gradient(out: Array, g: Array) -> Array:
    return np.where(out > 0, g, g.dtype.type(0)).astype(out.dtype, copy=False)


@accelerated_in_float32
def drop(x: Array, keep: Array, scale: float) -> Array:
    return np.where(keep, widened(x) * scale, 0).astype(x.dtype, copy=False)


def _below_peak(x: Array, axis: int) -> Array:
    wide = widened(x)
    return wide - wide.max(axis=axis, keepdims=True) if x.size else wide.copy()


@accelerated_in_float32
def softmax(x: Array, *, axis: int) -> Array:
    exps = _below_peak(x, axis)
    np.exp(exps, out=exps)
    exps /= exps.sum(axis=axis, keepdims=True)
    return exps.astype(x.dtype, copy=False)


@accelerated_in_float32
def softmax_gradient(out: Array, g: Array, *, axis: int) -> Array:
    wide, g = widened(out), widened(g)
    return (wide * (g - (wide * g).sum(axis=axis, keepdims=True))).astype(out.dtype, copy=False)


@accelerated_in_float32
def log_softmax(x: Array, *, axis: int) -> Array:
    shifted = _below_peak(x, axis)
    if x.size:
        shifted -= np.log(np.exp(shifted).sum(axis=axis, keepdims=True))
    return shifted.astype(x.dtype, copy=False)


@accelerated_in_float32
def log_softmax_gradient(out: Array, g: Array, *, axis: int) -> Array:
    g = widened(g)
    return (g - np.exp(widened(out)) * g.sum(axis=axis, keepdims=True)).astype(out.dtype, copy=False)


def peak(x: Array, *, axis: tuple[int, ...]) -> Array:
    """The maximum, with the axes kept; the lowest finite number where that is higher."""
    lowest = np.finfo(x.dtype).min
    if x.size:
        return np.maximum(x.max(axis=axis, keepdims=True), lowest)
    shape = [1 if index in axis else length for index, length in enumerate(x.shape)]
    return array_module(x).full(shape, lowest, x.dtype)
