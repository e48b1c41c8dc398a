"""Cross-entropy's passes over the logits, with no temporary of their size."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import compiled
from shardwise.kernels.cpu.operands import are_single, flat, matrix
from shardwise.kernels.cpu.simd import WIDTH, doubles, load, store, sum_of
from shardwise.kernels.cpu.special import decay, row_peak
from shardwise.kernels.reference.loss import with_label_terms


@compiled
def _row_maxima(out: Array, logits: Array) -> None:
    for index in range(len(logits)):
        out[index] = row_peak(logits[index])


@compiled
def _exp_sums(out: Array, logits: Array, peaks: Array) -> None:
    for index in range(len(logits)):
        row, peak, total = logits[index], peaks[index], doubles(0)
        for at in range(0, len(row), WIDTH):
            total += decay(load(row, at, -np.inf) - peak)
        out[index] = sum_of(total)


@compiled
def _logits_gradient(out: Array, logits: Array, columns: Array, peaks: Array, g: Array) -> None:
    for index in range(len(logits)):
        row, result, peak, factor = logits[index], out[index], peaks[index], g[index, 0]
        if factor == 0:
            for at in range(0, len(row), WIDTH):
                store(result, at, 0)
        else:
            for at in range(0, len(row), WIDTH):
                store(result, at, decay(load(row, at, 0) - peak) * factor)
        at = columns[index]
        if 0 <= at < len(row):
            term = decay(load(row, at, 0) - peak) * factor if factor != 0 else load(result, at, 0)
            store(result[: at + 1], at, term + g[index, 1])


def row_maxima(logits: Array) -> Any:
    """A NaN is passed over here, and shows in the row's sum."""
    if not are_single(logits):
        return NotImplemented
    peak = buffers.empty(logits.shape[:-1], np.float32)
    _row_maxima(flat(peak), matrix(logits))
    return peak.astype(logits.dtype, copy=False)


def row_terms(logits: Array, labels: Array, peak: Array, *, first: int) -> Any:
    if not are_single(logits):
        return NotImplemented
    sums, logits = buffers.empty(peak.shape, np.float32), buffers.contiguous(logits)
    _exp_sums(flat(sums), matrix(logits), flat(peak.astype(np.float32, copy=False)))
    return with_label_terms(sums, logits, labels, peak, first)


def logits_gradient(logits: Array, labels: Array, peak: Array, g: Array, *, first: int) -> Any:
    if not are_single(logits) or g.dtype != np.float32:
        return NotImplemented
    out = buffers.empty_like(logits)
    columns, peak = labels.astype(np.int64) - first, peak.astype(np.float32, copy=False)
    _logits_gradient(matrix(out), matrix(logits), flat(np.asarray(columns)), flat(peak), matrix(g))
    return out
