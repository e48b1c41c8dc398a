"""The pieces of cross-entropy, in one kernel each."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.buffers import contiguous, empty_like
from shardwise.backend.devices import Array
from shardwise.backend.dtypes import working_dtype
from shardwise.kernels.cuda.launch import fits, over_rows


def row_maxima(logits: Array) -> Array:
    if not fits(logits):
        return NotImplemented
    peaks = empty_like(logits, logits.shape[:-1])
    _over_classes("row_maxima", logits, peaks, contiguous(logits))
    return peaks


def row_terms(logits: Array, labels: Array, peak: Array, *, first: int) -> Array:
    if not fits(logits):
        return NotImplemented
    terms = empty_like(logits, (*labels.shape, 2), working_dtype(logits.dtype))
    _over_classes("row_terms", logits, terms, *_inputs(logits, labels, peak), int(first))
    return terms


def logits_gradient(logits: Array, labels: Array, peak: Array, g: Array, *, first: int) -> Array:
    if not fits(logits):
        return NotImplemented
    out = empty_like(logits)
    _over_classes("logits_gradient", logits, out, *_inputs(logits, labels, peak, g), int(first))
    return out


def _inputs(logits: Array, labels: Array, *per_row: Array) -> list[Array]:
    wide = working_dtype(logits.dtype)
    return [contiguous(logits), contiguous(labels, np.int64), *(contiguous(x, wide) for x in per_row)]


def _over_classes(kernel: str, like: Array, *arguments: Any) -> None:
    columns = like.shape[-1]
    over_rows(f"loss.{kernel}", (like.dtype,), *arguments, rows=like.size // columns, columns=columns)
