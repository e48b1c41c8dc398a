"""Sums over groups of rows, with no temporaries."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import compiled
from shardwise.kernels.cpu.operands import are_single, flat
from shardwise.kernels.cpu.simd import WIDTH, load, prefetch, store

# The processor cannot guess which rows come next.
_ROWS_AHEAD = 12


@compiled
def _add_picked(total: Array, places: Array, source: Array, picks: Array, weights: Array) -> None:
    for index in range(len(places)):
        row, term = total[places[index]], source[picks[index]]
        weight = weights[index] if len(weights) else np.float32(1)
        later = min(index + _ROWS_AHEAD, len(places) - 1)
        for at in range(0, len(row), WIDTH):
            prefetch(total[places[later]], at)
            prefetch(source[picks[later]], at)
            store(row, at, load(row, at, 0) + weight * load(term, at, 0))


def add_picked(total: Array, places: Array, source: Array, picks: Array, weights: Array | None) -> Any:
    if total.dtype != np.float32 or not are_single(source):
        return NotImplemented
    if not source.flags.c_contiguous:
        # Copying a table would cost all of its rows.
        source, picks = np.ascontiguousarray(source[picks]), np.arange(len(picks))
    weights = np.empty(0, np.float32) if weights is None else flat(weights.astype(np.float32, copy=False))
    _add_picked(total, flat(places), source, flat(picks), weights)
    return total
