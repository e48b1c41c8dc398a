"""A double of the cuBLAS calls in use. It reads column-major memory through pointers, as cuBLAS does."""

import ctypes

import ml_dtypes
import numpy as np

from tests.strict_cupy.state import gpu

CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_GEMM_DEFAULT = -1
CUBLAS_POINTER_MODE_HOST = 0
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 70, 77
HANDLE = 0xB1A5

_DTYPES = {0: np.dtype("f4"), 1: np.dtype("f8"), 2: np.dtype("f2"), 14: np.dtype(ml_dtypes.bfloat16)}
# (compute type, type of A and B, type of C), from the table for cublasGemmEx in the cuBLAS manual.
_SUPPORTED = {(68, 2, 2), (68, 2, 0), (68, 14, 14), (68, 14, 0), (68, 0, 0), (77, 0, 0), (70, 1, 1)}
_math_mode = 0


def getMathMode(handle):
    return _math_mode


def setMathMode(handle, mode):
    global _math_mode
    _math_mode = mode


def _matrices(pointer, dtype, rows, columns, leading, stride, batch):
    assert pointer and rows <= leading < 2**31 and stride >= 0, "CUBLAS_STATUS_INVALID_VALUE"
    extent = ((batch - 1) * stride + (columns - 1) * leading + rows) * dtype.itemsize
    strides = [dtype.itemsize * step for step in (stride, 1, leading)]
    return np.ndarray(
        (batch, rows, columns), dtype, (ctypes.c_char * extent).from_address(pointer), 0, strides
    )


def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB,
    beta, C, Ctype, ldc, strideC, batchCount, computeType, algo, name="gemmStridedBatchedEx",
):  # fmt: skip
    assert (handle, algo) == (HANDLE, CUBLAS_GEMM_DEFAULT)
    assert Atype == Btype and (computeType, Atype, Ctype) in _SUPPORTED, "CUBLAS_STATUS_NOT_SUPPORTED"
    assert _DTYPES[Ctype].itemsize > 2 or _math_mode & 16, "partial sums may be rounded to 16 bits"
    scalar, wide = (ctypes.c_double, "f8") if computeType == CUBLAS_COMPUTE_64F else (ctypes.c_float, "f4")
    alpha, beta = scalar.from_address(alpha).value, scalar.from_address(beta).value
    a = _matrices(A, _DTYPES[Atype], *((k, m) if transa else (m, k)), lda, strideA, batchCount).astype(wide)
    b = _matrices(B, _DTYPES[Btype], *((n, k) if transb else (k, n)), ldb, strideB, batchCount).astype(wide)
    c = _matrices(C, _DTYPES[Ctype], m, n, ldc, strideC, batchCount)
    if computeType == CUBLAS_COMPUTE_32F_FAST_TF32:
        a, b = ((x.view("u4") & np.uint32(0xFFFFE000)).view("f4") for x in (a, b))
    with np.errstate(all="ignore"):
        product = alpha * ((a.mT if transa else a) @ (b.mT if transb else b))
        c[...] = product + beta * c.astype(wide) if beta else product
    gpu.calls[name] += 1
    gpu.busy = True


def gemmEx(
    handle,
    transa,
    transb,
    m,
    n,
    k,
    alpha,
    A,
    Atype,
    lda,
    B,
    Btype,
    ldb,
    beta,
    C,
    Ctype,
    ldc,
    computeType,
    algo,
):
    gemmStridedBatchedEx(
        handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B, Btype, ldb, 0,
        beta, C, Ctype, ldc, 0, 1, computeType, algo, "gemmEx",
    )  # fmt: skip
