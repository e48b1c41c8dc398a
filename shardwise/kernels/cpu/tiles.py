"""Products of small float32 matrices, where BLAS would lose its time in calls and in packing.

The matrices are the padded ones of `padded`, so a product has no ragged edge to handle.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import called, inlined
from shardwise.kernels.cpu.simd import WIDTH, load_full, prefetch, singles, store_full

ROWS = 6
"""A product keeps ROWS x WIDTH sums in registers: twelve of the sixteen that AVX2 has."""

# How many rows ahead a copy asks for memory. The hardware does not foresee strided rows.
_ROWS_AHEAD = 12


def padded(*shapes: tuple[int, int]) -> list[Array]:
    """Matrices of zeros, with room for a last strip each way, also when transposed.

    Rows start on cache lines, and span an odd number of them so that they do not crowd into a few cache sets.
    """
    places, nbytes = _places(shapes)
    # The pool's memory is aligned.
    memory = buffers.empty((max(nbytes, buffers.POOLED_BYTES),), np.uint8)
    memory[:nbytes] = 0
    return [np.ndarray(shape, np.float32, memory, offset) for shape, offset in places]


@lru_cache(maxsize=256)
def _places(shapes: tuple[tuple[int, int], ...]) -> tuple[list[tuple[tuple[int, int], int]], int]:
    """Each padded shape with its offset, and the bytes that all take."""
    places, nbytes = [], 0
    for rows, columns in shapes:
        shape = rows + ROWS, (-(-(columns + ROWS) // WIDTH) | 1) * WIDTH
        places.append((shape, nbytes))
        nbytes += shape[0] * shape[1] * 4
    return places, nbytes


@inlined
def _multiply_tile(out: Array, i: int, j: int, x: Array, y: Array, depth: int, adds: bool) -> None:
    """The tile of `out` at (i, j) gets, or `adds`, the first ROWS rows of x times y from column j on."""
    x0, x1, x2, x3, x4, x5 = x[0], x[1], x[2], x[3], x[4], x[5]
    s0 = s1 = s2 = s3 = s4 = s5 = singles(0)
    for k in range(depth):
        factor = load_full(y, k, j)
        s0 += x0[k] * factor
        s1 += x1[k] * factor
        s2 += x2[k] * factor
        s3 += x3[k] * factor
        s4 += x4[k] * factor
        s5 += x5[k] * factor
    if adds:
        s0 += load_full(out, i, j)
        s1 += load_full(out, i + 1, j)
        s2 += load_full(out, i + 2, j)
        s3 += load_full(out, i + 3, j)
        s4 += load_full(out, i + 4, j)
        s5 += load_full(out, i + 5, j)
    store_full(out, i, j, s0)
    store_full(out, i + 1, j, s1)
    store_full(out, i + 2, j, s2)
    store_full(out, i + 3, j, s3)
    store_full(out, i + 4, j, s4)
    store_full(out, i + 5, j, s5)


@called
def multiply(out: Array, x: Array, y: Array, rows: int, columns: int, depth: int, adds: bool) -> None:
    """out[:rows, :columns] = x[:rows, :depth] @ y[:depth, :columns], or += that. Padding is written too."""
    for j in range(0, columns, WIDTH):
        for i in range(0, rows, ROWS):
            _multiply_tile(out, i, j, x[i:], y, depth, adds)


@called
def copy_rows(out: Array, out_first: int, x: Array, first: int, rows: int, columns: int) -> None:
    """Between matrices with dense rows, which need not be padded."""
    ragged = columns - columns % WIDTH
    for i in range(rows):
        for j in range(0, ragged, WIDTH):
            prefetch(x[first + i + _ROWS_AHEAD], j)
            prefetch(out[out_first + i + _ROWS_AHEAD], j)
            store_full(out, out_first + i, j, load_full(x, first + i, j))
        for j in range(ragged, columns):
            out[out_first + i, j] = x[first + i, j]


@called
def transpose(out: Array, x: Array, rows: int, columns: int) -> None:
    for i in range(0, rows, ROWS):
        x0, x1, x2, x3, x4, x5 = x[i], x[i + 1], x[i + 2], x[i + 3], x[i + 4], x[i + 5]
        for j in range(columns):
            row = out[j]
            row[i], row[i + 1], row[i + 2] = x0[j], x1[j], x2[j]
            row[i + 3], row[i + 4], row[i + 5] = x3[j], x4[j], x5[j]


@called
def clear(out: Array) -> None:
    for i in range(out.shape[0]):
        for j in range(0, out.shape[1], WIDTH):
            store_full(out, i, j, singles(0))
