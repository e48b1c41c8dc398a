"""Layer norm and RMS norm over the axes from `axis` on. RMS norm is layer norm with no mean taken off."""

from __future__ import annotations

import math

import numpy as np

from shardwise.backend.devices import Array
from shardwise.backend.dtypes import working_dtype
from shardwise.kernels.registry import accelerated_in_float32


def _matrix(x: Array, axis: int, dtype: np.dtype) -> Array:
    """With one row for each set of elements that is normalized together."""
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])).astype(dtype, copy=False)


def _row_means(matrix: Array) -> Array:
    return matrix.sum(axis=1, keepdims=True) / max(matrix.shape[1], 1)


def _half_centered(rows: Array, mean: Array) -> Array:
    """(rows - mean) / 2, which cannot overflow."""
    halves = rows * 0.5
    if mean is not None:
        halves -= mean * 0.5
    return halves


@accelerated_in_float32
def normalize(
    x: Array, weight: Array, bias: Array, *, axis: int, eps: float, centered: bool, dtype: np.dtype
) -> tuple[Array, Array | None, Array]:
    """The result as `dtype`, each row's mean if `centered`, and the reciprocal of its deviation."""
    working, width = working_dtype(dtype), math.prod(x.shape[axis:])
    count = max(width, 1)
    # A single row stays 1-D: its statistics are then scalars, which cost a tenth as much as tiny arrays.
    rows = x.reshape(width if x.size == count else (math.prod(x.shape[:axis]), width)).astype(
        working, copy=False
    )
    per_row, is_matrix, mean = x.shape[:axis], rows.ndim == 2, None
    # In float64, no sum or square of float32 numbers overflows or vanishes.
    wide = np.promote_types(working, np.float64)
    if centered:
        mean = (rows.sum(-1, wide, keepdims=is_matrix) / count).astype(working)
    rows = _half_centered(rows, mean)
    # einsum widens a piece at a time, but never warns.
    squares = (
        (rows * rows).sum(-1) if wide == working else np.einsum("...i,...i->...", rows, rows, dtype=wide)
    )
    rstd = 1 / np.sqrt(squares * (4 / count) + eps)
    rows *= 2 * (rstd[:, None] if is_matrix else rstd)
    if weight is not None:
        rows *= weight.ravel()
    if bias is not None:
        rows += bias.ravel()
    return (
        rows.reshape(x.shape).astype(dtype, copy=False),
        None if mean is None else mean.reshape(per_row),
        rstd.astype(working).reshape(per_row),
    )


@accelerated_in_float32
def normalize_gradient(
    x: Array, g: Array, weight: Array, mean: Array, rstd: Array, *, axis: int
) -> tuple[Array, Array, Array]:
    """Of x in its dtype; of the weight and the bias, flat and in the dtype of `rstd`."""
    rows, g = _matrix(x, axis, rstd.dtype), _matrix(g, axis, rstd.dtype)
    rstd = rstd.reshape(-1, 1)
    normal = _half_centered(rows, None if mean is None else mean.reshape(-1, 1))
    normal *= 2 * rstd
    scaled = g if weight is None else g * _matrix(weight, 0, rstd.dtype)
    dx = scaled - normal * _row_means(scaled * normal)
    if mean is not None:
        dx -= _row_means(scaled)
    dx *= rstd
    return dx.reshape(x.shape).astype(x.dtype, copy=False), (g * normal).sum(axis=0), g.sum(axis=0)
