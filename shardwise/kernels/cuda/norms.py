"""Layer norm and RMS norm, in one kernel each way."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.backend.buffers import contiguous, empty_like
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import working_dtype
from shardwise.kernels.cuda.launch import fits, over_rows

# Enough blocks to fill a GPU, and few enough that their sums for the weight and the bias stay in its cache.
GRADIENT_BLOCKS = 512


def normalize(
    x: Array, weight: Array, bias: Array, *, axis: int, eps: float, centered: bool, dtype: np.dtype
) -> Any:
    stored = {p.dtype for p in (weight, bias) if p is not None} or {dtype}
    if not fits(x, weight, bias) or dtype != x.dtype or len(stored) > 1:
        return NotImplemented
    out, rstd = empty_like(x), empty_like(x, x.shape[:axis], working_dtype(dtype))
    mean = empty_like(rstd) if centered else None
    over_rows(
        "norms.normalize",
        (dtype, *stored),
        *(out, mean, rstd, *_dense(x, weight, bias), float(eps)),
        rows=rstd.size,
        columns=math.prod(x.shape[axis:]),
    )
    return out, mean, rstd


def normalize_gradient(x: Array, g: Array, weight: Array, mean: Array, rstd: Array, *, axis: int) -> Any:
    if not fits(x, g, weight, rstd):
        return NotImplemented
    blocks, columns = min(rstd.size, GRADIENT_BLOCKS), math.prod(x.shape[axis:])
    dx, sums = empty_like(x), array_module(x).zeros((blocks, 2, columns), rstd.dtype)
    over_rows(
        "norms.normalize_gradient",
        (x.dtype, g.dtype, (x if weight is None else weight).dtype),
        *(dx, sums, *_dense(x, g, weight, mean, rstd)),
        rows=rstd.size,
        columns=columns,
        blocks=blocks,
    )
    dweight, dbias = sums.sum(axis=0)
    return dx, dweight, dbias


def _dense(*arrays: Array | None) -> list[Array | None]:
    return [None if array is None else contiguous(array) for array in arrays]
