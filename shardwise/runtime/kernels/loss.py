"""Cross-entropy in pieces, for a rank that holds the classes from `first` on.

A row's two terms are the sum of exp(logit - peak) and its label's logit - peak; both add up across ranks.
"""

from __future__ import annotations

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array, array_module
from shardwise.comm.dtypes import working_dtype
from shardwise.runtime.kernels.products import as_rows
from shardwise.runtime.kernels.rows import held_rows
from shardwise.runtime.kernels.tuning import tunable


@tunable
def row_maxima(logits: Array) -> Array:
    if logits.shape[-1]:
        return logits.max(axis=-1)
    return array_module(logits).full(logits.shape[:-1], -np.inf, logits.dtype)


@tunable
def exponentiate(logits: Array, labels: Array, peak: Array, *, first: int) -> tuple[Array, Array]:
    """Each row's terms, and exp(logits - peak)."""
    xp, dtype = array_module(logits), working_dtype(logits.dtype)
    exps = buffers.empty_like(logits, dtype=dtype)
    np.subtract(logits, peak[..., None], out=exps, dtype=dtype)
    matrix = as_rows(exps)
    local, held = held_rows(labels, first, logits.shape[-1])
    terms = xp.zeros((len(matrix), 2), dtype)
    terms[held, 1] = matrix[held, local[held]]
    np.exp(matrix, out=matrix)
    terms[:, 0] = matrix.sum(axis=1)
    return terms.reshape(*labels.shape, 2), exps


@tunable
def logits_gradient(exps: Array, labels: Array, g: Array, *, first: int) -> Array:
    result = np.multiply(exps, g[..., :1], out=buffers.empty_like(exps))
    local, held = held_rows(labels, first, exps.shape[-1])
    as_rows(result)[held, local[held]] += as_rows(g)[held, 1]
    return result


def row_losses(terms: Array, labels: Array, *, ignore_index: int) -> Array:
    return np.where(labels != ignore_index, np.log(terms[..., 0]) - terms[..., 1], 0)


def row_gradient(terms: Array, labels: Array, g: Array, *, ignore_index: int) -> Array:
    g = np.where(labels != ignore_index, g, 0).astype(terms.dtype)
    return np.stack([g / terms[..., 0], -g], axis=-1)
