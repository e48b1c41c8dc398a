"""Matrix products, each as one call of BLAS where it can be."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import HALF_FLOATS, working_dtype
from shardwise.kernels.blas import gemm
from shardwise.kernels.reference.casts import convert, dense
from shardwise.kernels.reference.vectors import is_streamed, vector_product
from shardwise.kernels.registry import accelerated

# Below this many elements in each operand, preparing the call costs more than it can save.
_SMALL = 4096
# A smaller accumulator gets the finished product added, which rounds as the two ops would.
IN_PLACE_FROM_ELEMENTS = 4096


def matmul(x: Array, y: Array, *, trans_x: bool = False, trans_y: bool = False) -> Array:
    if trans_x and x.ndim > 1:
        x = x.swapaxes(-1, -2)
    if trans_y and y.ndim > 1:
        y = y.swapaxes(-1, -2)
    if x.size < _SMALL and y.size < _SMALL and x.dtype.itemsize > 2:
        return x @ y
    if y.ndim == 2 and x.size == len(y) and is_streamed(x, y):
        return vector_product(x.reshape(-1), y).reshape(x.shape[:-1] + y.shape[1:])
    if x.ndim == 2 and y.ndim == 1 and is_streamed(y, x):
        return vector_product(y, x.T)
    if x.shape[-2:-1] in ((), (1,)) and _is_ready(x, y) and (y.ndim > 2 or x.size == x.shape[-1]):
        # Single rows, as in generating a token: the product is brief, and its result too small to be pooled.
        return x @ y
    dtype = np.result_type(x.dtype, y.dtype)
    if x.ndim > 2 and y.ndim <= 2:
        return product(as_rows(x), y, dtype=dtype).reshape(x.shape[:-1] + y.shape[1:])
    return product(x, y, dtype=dtype)


def _is_ready(x: Array, y: Array) -> bool:
    if type(x) is not np.ndarray or x.dtype != y.dtype or x.itemsize <= 2:
        return False
    return x.strides[-1] == x.itemsize and x.itemsize in y.strides[-2:] and min(y.strides[-2:]) > 0


def as_rows(x: Array) -> Array:
    """With all axes but the last folded into one."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@accelerated
def product(x: Array, y: Array, *, dtype: np.dtype) -> Array:
    """x @ y as `dtype`. 16-bit floats are multiplied in float32: NumPy has no BLAS for them."""
    are_matrices = type(x) is np.ndarray and x.ndim == 2 == y.ndim and x.flags.forc and y.flags.forc
    if are_matrices and x.dtype == dtype == y.dtype and x.itemsize > 2:
        return _multiply(x, y)
    working = working_dtype(dtype)
    x, y = _for_blas(x, working), _for_blas(y, working)
    if x.ndim == 1 or y.ndim == 1:
        return array_module(x).asarray(x @ y).astype(dtype, copy=False)
    if x.ndim == 2 == y.ndim:
        return dense(_multiply(x, y), dtype)
    batch = x.shape[:-2]
    if batch != y.shape[:-2]:
        batch = np.broadcast_shapes(batch, y.shape[:-2])
    result = np.matmul(x, y, out=buffers.empty_like(x, (*batch, x.shape[-2], y.shape[-1])))
    return dense(result, dtype)


def _multiply(x: Array, y: Array) -> Array:
    out = buffers.empty_like(x, (len(x), y.shape[1]))
    return gemm(out, x, y) if type(x) is np.ndarray else np.matmul(x, y, out=out)


def _for_blas(x: Array, dtype: np.dtype) -> Array:
    """BLAS takes matrices that are dense along one axis; NumPy would loop slowly over others."""
    if x.ndim > 1 and x.strides[-2] == x.itemsize != x.strides[-1]:
        return _for_blas(x.swapaxes(-1, -2), dtype).swapaxes(-1, -2)
    if x.dtype == dtype and x.strides[-1] == x.itemsize and (x.ndim == 1 or x.strides[-2] > 0):
        return x
    return convert(x, dtype)


@accelerated
def add_product(total: Array, x: Array, y: Array) -> Array:
    """total += x.T @ y, for matrices; `total` is C-contiguous."""
    if (
        isinstance(total, np.ndarray)
        and total.dtype.char in "fdFD"
        and total.size >= IN_PLACE_FROM_ELEMENTS
        and len(x)
    ):
        return gemm(total, dense(x, total.dtype).T, dense(y, total.dtype), adds=True)
    total[...] = total + product(x.T, y, dtype=working_dtype(total.dtype))
    return total


def linear_param_grad_add(
    x: Array, dout: Array, dweight: Any, dbias: Any, *, multi_precision: bool, has_bias: bool, site: Any
) -> tuple[Array, Array | None]:
    x, dout = as_rows(x), as_rows(dout)
    dtype = site.outputs[0].dtype
    if dweight is None:
        dweight = product(x.T, dout, dtype=dtype)
    else:
        dweight = add_product(dense(dweight, dtype), x, dout)
    if not has_bias:
        return dweight, None
    dtype = site.outputs[1].dtype
    column_sums = dout.sum(axis=0, dtype=np.float32 if dtype in HALF_FLOATS else dtype)
    return dweight, (column_sums if dbias is None else dbias + column_sums).astype(dtype, copy=False)
