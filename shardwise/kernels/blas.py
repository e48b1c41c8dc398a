"""Products of host matrices: by NumPy's BLAS, or by MKL where the extra `[mkl]` is installed and is faster.

Replicas must agree, so the choice follows from shapes, dtypes and the kind of processor alone.
"""

from __future__ import annotations

import ctypes
import os
import struct
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.backend import buffers

# On smaller products MKL's reproducible mode is no faster than OpenBLAS.
MKL_FROM_MULTIPLICATIONS = 2**23

_MKL_ROUTINES: dict[np.dtype, tuple[str, Any]] = {
    np.dtype(np.float32): ("cblas_sgemm_64", ctypes.c_float),
    np.dtype(np.float64): ("cblas_dgemm_64", ctypes.c_double),
}
# From mkl_cblas.h and mkl_types.h.
_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112
_CBWR_AUTO_STRICT = 0x10002


@cache
def thread_count() -> int:
    """How many threads this rank's BLAS may use."""
    from threadpoolctl import threadpool_info

    counts = [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]
    return min(counts, default=os.cpu_count() or 1)


def gemm(out: np.ndarray, x: np.ndarray, y: np.ndarray, *, adds: bool = False) -> np.ndarray:
    """out = x @ y, or += that, for matrices of one dtype. `out` is C-contiguous."""
    if _suits_mkl(out, x, y) and (mkl := load_mkl()):
        (x, x_form, x_leading), (y, y_form, y_leading) = _operand(x), _operand(y)
        factors = x.ctypes.data, x_leading, y.ctypes.data, y_leading
        routine = getattr(mkl, _MKL_ROUTINES[out.dtype][0])
        routine(
            _ROW_MAJOR, x_form, y_form, *out.shape, len(y), 1, *factors, adds, out.ctypes.data, y.shape[1]
        )
    elif adds:
        (x, x_form, x_leading), (y, y_form, y_leading) = _operand(x), _operand(y)
        routine, one = _fortran_gemm(out.dtype)
        n, m, k, ldy, ldx = (struct.pack("i", i) for i in (y.shape[1], *x.shape, y_leading, x_leading))
        forms = (b"N" if form == _AS_IT_IS else b"T" for form in (y_form, x_form))
        # Fortran sees C order as the transpose, so it is asked for out.T += y.T @ x.T.
        routine(*forms, n, m, k, one, y.ctypes.data, ldy, x.ctypes.data, ldx, one, out.ctypes.data, n)
    else:
        np.matmul(x, y, out=out)
    return out


@cache
def _fortran_gemm(dtype: np.dtype) -> tuple[Any, bytes]:
    """And the number 1. SciPy's Python wrapper holds the GIL, which would stop the transfers in flight."""
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__["sdcz"["fdFD".index(dtype.char)] + "gemm"]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = address_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(address), np.ones((), dtype).tobytes()


def _suits_mkl(out: np.ndarray, x: np.ndarray, y: np.ndarray) -> bool:
    if out.size * len(y) < MKL_FROM_MULTIPLICATIONS or out.dtype not in _MKL_ROUTINES:
        return False
    # NumPy has cheaper routines for a vector, and for a matrix times its own transpose.
    return min(*out.shape, len(y)) > 1 and x.__array_interface__ != y.T.__array_interface__


def _operand(x: np.ndarray) -> tuple[np.ndarray, int, int]:
    """The matrix or a copy that BLAS can read, whether that is transposed, and its leading dimension."""
    for rows, form in ((x, _AS_IT_IS), (x.T, _TRANSPOSED)):
        if x.flags.aligned and rows.strides[1] == x.itemsize and rows.strides[0] >= rows[0].nbytes:
            return x, form, rows.strides[0] // x.itemsize
    return buffers.copy(x), _AS_IT_IS, x.shape[1]


@cache
def load_mkl() -> ctypes.CDLL | None:
    """None if it is not installed, or would not gain."""
    from importlib import metadata

    files = (file for package in metadata.distributions(name="mkl") for file in package.files or ())
    path = next((file.locate() for file in files if file.name.startswith("libmkl_rt.so")), None)
    # MKL takes slower paths on other makers' processors, and is strictly reproducible only from AVX2 on.
    if path is None or not {"GenuineIntel", "avx2"} <= _processor_words():
        return None
    threads, mkl = thread_count(), ctypes.CDLL(str(path))
    # In this mode neither alignment nor thread count changes a bit. It is refused if MKL is in use already.
    if mkl.MKL_CBWR_Set(_CBWR_AUTO_STRICT) != 0:
        return None
    mkl.MKL_Set_Num_Threads(min(threads, mkl.MKL_Get_Max_Threads()))
    length, matrix = ctypes.c_int64, [ctypes.c_void_p, ctypes.c_int64]
    for name, real in _MKL_ROUTINES.values():
        routine = getattr(mkl, name)
        routine.argtypes = [*[ctypes.c_int] * 3, *[length] * 3, real, *matrix, *matrix, real, *matrix]
    return mkl


def _processor_words() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text().split())
