"""A vector times a large matrix, which is bound by memory.

BLAS reads neighbouring rows together. Reading four distant stretches keeps four prefetch streams busy.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import compiled, inlined
from shardwise.kernels.cpu.simd import WIDTH, load, read_ahead_once, singles, store, sum_of


@inlined
def _stream(a: Array, b: Array, c: Array, d: Array, at: int) -> None:
    read_ahead_once(a, at)
    read_ahead_once(b, at)
    read_ahead_once(c, at)
    read_ahead_once(d, at)


@compiled
def _add_rows(out: Array, matrix: Array, weights: Array) -> None:
    quarter = len(matrix) // 4
    for i in range(quarter):
        j, k, m = i + quarter, i + 2 * quarter, i + 3 * quarter
        a, b, c, d = matrix[i], matrix[j], matrix[k], matrix[m]
        wa, wb, wc, wd = weights[i], weights[j], weights[k], weights[m]
        for at in range(0, len(out), WIDTH):
            _stream(a, b, c, d, at)
            terms = wa * load(a, at, 0) + wb * load(b, at, 0) + wc * load(c, at, 0) + wd * load(d, at, 0)
            store(out, at, load(out, at, 0) + terms)
    for i in range(4 * quarter, len(matrix)):
        for at in range(0, len(out), WIDTH):
            store(out, at, load(out, at, 0) + weights[i] * load(matrix[i], at, 0))


@compiled
def _dot_rows(out: Array, matrix: Array, vector: Array) -> None:
    quarter, last = -(-len(matrix) // 4), len(matrix) - 1
    for i in range(quarter):
        j, k, m = min(i + quarter, last), min(i + 2 * quarter, last), min(i + 3 * quarter, last)
        a, b, c, d = matrix[i], matrix[j], matrix[k], matrix[m]
        sa = sb = sc = sd = singles(0)
        for at in range(0, len(vector), WIDTH):
            _stream(a, b, c, d, at)
            values = load(vector, at, 0)
            sa += values * load(a, at, 0)
            sb += values * load(b, at, 0)
            sc += values * load(c, at, 0)
            sd += values * load(d, at, 0)
        out[i], out[j], out[k], out[m] = sum_of(sa), sum_of(sb), sum_of(sc), sum_of(sd)


def vector_product(vector: Array, matrix: Array) -> Any:
    if not matrix.flags.forc:
        return NotImplemented
    out, vector = np.zeros(matrix.shape[1], np.float32), np.ascontiguousarray(vector, np.float32)
    if matrix.flags.c_contiguous:
        _add_rows(out, matrix, vector)
    else:
        _dot_rows(out, matrix.T, vector)
    return out.astype(matrix.dtype, copy=False)
