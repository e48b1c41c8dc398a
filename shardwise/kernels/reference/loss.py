"""Cross-entropy in pieces, for a rank that holds the classes from `first` on.

A row's two terms are the sum of exp(logit - peak) and its label's logit - peak; both add up across ranks.
"""

from __future__ import annotations

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import working_dtype
from shardwise.kernels.reference.products import as_rows
from shardwise.kernels.reference.rows import held_rows
from shardwise.kernels.registry import accelerated_in_float32


@accelerated_in_float32
def row_maxima(logits: Array) -> Array:
    if logits.shape[-1]:
        return logits.max(axis=-1)
    return array_module(logits).full(logits.shape[:-1], -np.inf, logits.dtype)


def _exponentials(logits: Array, peak: Array) -> Array:
    exps = buffers.empty_like(logits, dtype=working_dtype(logits.dtype))
    np.subtract(logits, peak[..., None], out=exps, dtype=exps.dtype)
    return np.exp(exps, out=exps)


def with_label_terms(sums: Array, logits: Array, labels: Array, peak: Array, first: int) -> Array:
    local, held = held_rows(labels, first, logits.shape[-1])
    terms = array_module(logits).zeros((labels.size, 2), sums.dtype)
    terms[:, 0] = sums.reshape(-1)
    chosen = as_rows(logits)[held, local[held]]
    terms[held, 1] = np.subtract(chosen, peak.reshape(-1)[held], dtype=sums.dtype)
    return terms.reshape(*labels.shape, 2)


@accelerated_in_float32
def row_terms(logits: Array, labels: Array, peak: Array, *, first: int) -> Array:
    return with_label_terms(_exponentials(logits, peak).sum(axis=-1), logits, labels, peak, first)


@accelerated_in_float32
def logits_gradient(logits: Array, labels: Array, peak: Array, g: Array, *, first: int) -> Array:
    """From the gradient of the terms. An ignored row's is zero, whatever its logits hold."""
    result, g = as_rows(_exponentials(logits, peak)), as_rows(g)
    result *= g[:, :1]
    result[g[:, 0] == 0] = 0
    local, held = held_rows(labels, first, logits.shape[-1])
    result[held, local[held]] += g[held, 1]
    return result.reshape(logits.shape).astype(logits.dtype, copy=False)


def row_losses(terms: Array, labels: Array, *, ignore_index: int) -> Array:
    return np.where(labels != ignore_index, np.log(terms[..., 0]) - terms[..., 1], 0)


def row_gradient(terms: Array, labels: Array, g: Array, *, ignore_index: int) -> Array:
    slopes = np.stack([g / terms[..., 0], -g], axis=-1)
    return np.where((labels != ignore_index)[..., None], slopes, 0).astype(terms.dtype, copy=False)
