"""Activations and softmax, in one kernel each way."""

from __future__ import annotations

from functools import partial

from shardwise.backend.buffers import contiguous, empty_like
from shardwise.backend.devices import Array
from shardwise.kernels.cuda.launch import fits, over_elements, over_rows


def _activate(name: str, x: Array) -> Array:
    if not fits(x):
        return NotImplemented
    out = empty_like(x)
    over_elements("activations.activate", (name, x.dtype), out, contiguous(x), size=x.size)
    return out


def _gradient(name: str, x: Array, g: Array) -> Array:
    if not fits(x, g) or g.shape != x.shape:
        return NotImplemented
    out, types = empty_like(x), (name, x.dtype, g.dtype)
    over_elements("activations.activate_gradient", types, out, contiguous(x), contiguous(g), size=x.size)
    return out


def gelu(x: Array, *, approximate: bool) -> Array:
    return _activate("ApproximateGelu" if approximate else "Gelu", x)


def gelu_gradient(x: Array, g: Array, *, approximate: bool) -> Array:
    return _gradient("ApproximateGelu" if approximate else "Gelu", x, g)


silu, silu_gradient = partial(_activate, "Silu"), partial(_gradient, "Silu")
sigmoid, sigmoid_gradient = partial(_activate, "Sigmoid"), partial(_gradient, "Sigmoid")
relu_gradient = partial(_gradient, "Relu")


def drop(x: Array, keep: Array, scale: float) -> Array:
    if not fits(x) or keep.shape != x.shape:
        return NotImplemented
    out = empty_like(x)
    over_elements(
        "activations.drop", (x.dtype,), out, contiguous(x), contiguous(keep), float(scale), size=x.size
    )
    return out


def _along_rows(kernel: str, logarithm: bool, x: Array, *others: Array, axis: int) -> Array:
    if not fits(x, *others) or axis not in (-1, x.ndim - 1) or any(g.shape != x.shape for g in others):
        return NotImplemented
    out, arrays, columns = empty_like(x), [contiguous(array) for array in (x, *others)], x.shape[-1]
    types = tuple(array.dtype for array in arrays)
    over_rows(
        f"activations.{kernel}", types, out, *arrays, logarithm, rows=x.size // columns, columns=columns
    )
    return out


softmax, log_softmax = partial(_along_rows, "softmax", False), partial(_along_rows, "softmax", True)
softmax_gradient = partial(_along_rows, "softmax_gradient", False)
log_softmax_gradient = partial(_along_rows, "softmax_gradient", True)
