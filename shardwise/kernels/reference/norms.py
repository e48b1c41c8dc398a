"""Layer norm and RMS norm over the axes from `axis` on. RMS norm is layer norm with no mean taken off.

They work in float64, where no square of a float32 overflows or vanishes.
"""

from __future__ import annotations

import math

import numpy as np

from shardwise.backend.devices import Array
from shardwise.backend.dtypes import working_dtype
from shardwise.kernels.registry import accelerated_in_float32


def wide_dtype(working: np.dtype) -> np.dtype:
    return np.promote_types(working, np.float64)


def _matrix(x: Array, axis: int, dtype: np.dtype) -> Array:
    """With one row for each set of elements that is normalized together."""
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])).astype(dtype, copy=False)


def _row_means(matrix: Array) -> Array:
    return matrix.sum(axis=1, keepdims=True) / max(matrix.shape[1], 1)


@accelerated_in_float32
def normalize(
    x: Array, weight: Array, bias: Array, *, axis: int, eps: float, centered: bool, dtype: np.dtype
) -> tuple[Array, Array | None, Array]:
    """The result as `dtype`, each row's mean if `centered`, and the reciprocal of its deviation."""
    working, width = working_dtype(dtype), math.prod(x.shape[axis:])
    count = max(width, 1)
    # A single row stays 1-D: its statistics are then scalars, which cost a tenth as much as tiny arrays.
    rows = x.reshape(width if x.size == count else (math.prod(x.shape[:axis]), width))
    rows = rows.astype(wide_dtype(working), copy=False)
    per_row, is_matrix, mean = x.shape[:axis], rows.ndim == 2, None
    if centered:
        mean = rows.sum(-1, keepdims=is_matrix) / count
        rows = rows - mean
    rstd = 1 / np.sqrt((rows * rows).sum(-1, keepdims=is_matrix) / count + eps)
    rows = rows * rstd
    if weight is not None:
        rows *= weight.ravel()
    if bias is not None:
        rows += bias.ravel()
    return (
        rows.reshape(x.shape).astype(dtype, copy=False),
        None if mean is None else mean.astype(working).reshape(per_row),
        rstd.astype(working).reshape(per_row),
    )


@accelerated_in_float32
def normalize_gradient(
    x: Array, g: Array, weight: Array, mean: Array, rstd: Array, *, axis: int
) -> tuple[Array, Array, Array]:
    """Of x in its dtype; of the weight and the bias, flat and in the dtype of `rstd`."""
    wide = wide_dtype(rstd.dtype)
    rows, g = _matrix(x, axis, wide), _matrix(g, axis, wide)
    rstd = rstd.reshape(-1, 1)
    normal = (rows if mean is None else rows - mean.reshape(-1, 1)) * rstd
    scaled = g if weight is None else g * _matrix(weight, 0, wide)
    dx = scaled - normal * _row_means(scaled * normal)
    if mean is not None:
        dx -= _row_means(scaled)
    dx *= rstd
    dweight, dbias = (terms.sum(axis=0).astype(rstd.dtype, copy=False) for terms in (g * normal, g))
    return dx.reshape(x.shape).astype(x.dtype, copy=False), dweight, dbias
