"""Matrix products through cuBLAS. 16-bit floats go to the tensor cores as they are, and add up in float32."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

import numpy as np

from shardwise.backend.buffers import contiguous, copy, empty_like
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import HALF_FLOATS, bfloat16, working_dtype

# From library_types.h and cublas_api.h; CuPy 13 does not name them all.
_DATA_TYPES = {np.dtype(np.float32): 0, np.dtype(np.float64): 1, np.dtype(np.float16): 2, bfloat16: 14}
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_INT_LIMIT = 2**31
_ZERO_AND_ONE = {np.dtype(kind): np.array([0, 1], kind) for kind in (np.float32, np.float64)}


class _Operand(NamedTuple):
    """Matrices as cuBLAS takes them: dense along one axis, and evenly spaced. Distances are in elements."""

    array: Array
    transposed: bool
    leading: int
    spacing: int


def product(x: Array, y: Array, *, dtype: np.dtype) -> Array:
    if not _takes(x, y, dtype):
        return NotImplemented
    left, right = x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2]) if max(x.ndim, y.ndim) > 2 else ()
    stored = _operand_dtype(x, y, dtype)
    result = empty_like(
        x, (*batch, left.shape[-2], right.shape[-1]), dtype if stored in HALF_FLOATS else stored
    )
    _gemm(result, _operand(left, batch, stored), _operand(right, batch, stored), beta=0)
    shape = (*batch, *x.shape[-2:-1], *y.shape[1:][-1:])
    return contiguous(result if shape == result.shape else result.reshape(shape), dtype)


def add_product(total: Array, x: Array, y: Array) -> Array:
    stored = _operand_dtype(x, y, total.dtype)
    if not _takes(x, y, total.dtype) or (total.dtype in HALF_FLOATS and stored != total.dtype):
        return NotImplemented
    _gemm(total, _operand(x.T, (), stored), _operand(y, (), stored), beta=1)
    return total


def _takes(x: Array, y: Array, dtype: np.dtype) -> bool:
    return dtype in _DATA_TYPES and x.size > 0 and y.size > 0 and max(*x.shape, *y.shape) < _INT_LIMIT


def _operand_dtype(x: Array, y: Array, result: np.dtype) -> np.dtype:
    as_they_are = x.dtype == y.dtype and x.dtype in HALF_FLOATS and result in (x.dtype, np.float32)
    return x.dtype if as_they_are else working_dtype(np.dtype(result))


def _operand(x: Array, batch: tuple[int, ...], dtype: np.dtype) -> _Operand:
    x = x if x.dtype == dtype else copy(x, dtype)
    if x.shape[:-2] != batch:
        x = array_module(x).broadcast_to(x, (*batch, *x.shape[-2:]))
    *outer, (rows, down), (columns, across) = (
        (length, stride // x.itemsize) for length, stride in zip(x.shape, x.strides, strict=True)
    )
    outer = [(length, step) for length, step in outer if length > 1]
    spacing = outer[-1][1] if outer else 0
    even = spacing >= 0 and all(
        step == spacing * math.prod(length for length, _ in outer[at + 1 :])
        for at, (_, step) in enumerate(outer)
    )
    # The stride of an axis of length 1 means nothing.
    if even and (across == 1 or columns == 1) and (rows == 1 or columns <= down < _INT_LIMIT):
        return _Operand(x, False, down if rows > 1 else columns, spacing)
    if even and (down == 1 or rows == 1) and rows <= across < _INT_LIMIT:
        return _Operand(x, True, across, spacing)
    return _Operand(copy(x), False, columns, rows * columns)


def _gemm(out: Array, x: _Operand, y: _Operand, beta: int) -> None:
    """out = x @ y + beta * out. cuBLAS sees C order as the transpose, so it is asked for y.T @ x.T."""
    cuda = array_module(out).cuda
    cublas, handle = cuda.cublas, cuda.get_cublas_handle()
    (rows, columns), depth = out.shape[-2:], x.array.shape[-1]
    count, factors = out.size // (rows * columns), _ZERO_AND_ONE[working_dtype(out.dtype)]
    one, beta_address = (factors.ctypes.data + at * factors.itemsize for at in (1, beta))
    flips = (cublas.CUBLAS_OP_T if operand.transposed else cublas.CUBLAS_OP_N for operand in (y, x))
    head = (handle, *flips, columns, rows, depth, one)
    a, b = ((z.array.data.ptr, _DATA_TYPES[z.array.dtype], z.leading) for z in (y, x))
    c = (beta_address, out.data.ptr, _DATA_TYPES[out.dtype], columns)
    tail = (getattr(cublas, _compute_type(x.array.dtype)), cublas.CUBLAS_GEMM_DEFAULT)
    # By default, cuBLAS may round the partial sums of a split product to the result's 16 bits.
    mode = cublas.getMathMode(handle)
    cublas.setMathMode(handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
    try:
        if count == 1:
            cublas.gemmEx(*head, *a, *b, *c, *tail)
        else:
            cublas.gemmStridedBatchedEx(*head, *a, y.spacing, *b, x.spacing, *c, rows * columns, count, *tail)
    finally:
        cublas.setMathMode(handle, mode)


def _compute_type(operands: np.dtype) -> str:
    if operands == np.float64:
        return "CUBLAS_COMPUTE_64F"
    # CuPy's own switch, so that one setting governs its products and these.
    if operands == np.float32 and os.environ.get("CUPY_TF32", "0") != "0":
        return "CUBLAS_COMPUTE_32F_FAST_TF32"
    return "CUBLAS_COMPUTE_32F"
