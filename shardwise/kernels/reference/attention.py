"""Attention on blocks of shape (batch, heads, positions, size).

Each key-value head serves an equal run of query heads. Query i sees the keys up to i + `diagonal`, or all
if that is None. `mask` (boolean or additive) broadcasts against the scores, and `keep` (for dropout) has
their shape; either may be None. The gradient computes the weights again, so they are never stored.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.kernels.reference.activations import peak, softmax_gradient, widened
from shardwise.kernels.reference.products import matmul
from shardwise.kernels.registry import accelerated


def _score_count(q: Array, k: Array, *_: Any) -> int:
    return math.prod(q.shape[:3]) * k.shape[2] * (q.itemsize <= 4)


def _grouped(x: Array, k: Array) -> Array:
    """The query heads that share a key-value head, as one long run of queries."""
    batch, heads, length, size = x.shape
    return widened(x).reshape(batch, k.shape[1], heads // k.shape[1] * length, size)


def _against(x: Array, k: Array) -> Array:
    return matmul(_grouped(x, k), widened(k), trans_y=True).reshape(*x.shape[:3], k.shape[2])


def _mix(weights: Array, v: Array) -> Array:
    return matmul(_grouped(weights, v), widened(v)).reshape(*weights.shape[:3], v.shape[3])


@accelerated(work=lambda *_: 0)
def weigh(scores: Array, mask: Array, *, scale: float, diagonal: int | None) -> Array:
    """The masked softmax of `scores`, which may be overwritten. A query that sees no key gets zeros."""
    xp, (queries, keys) = array_module(scores), scores.shape[2:]
    scores *= scale
    if mask is not None and mask.dtype.kind == "b":
        scores = xp.where(mask, scores, -np.inf)
    elif mask is not None:
        scores += widened(mask)
    if diagonal is not None and diagonal < keys - 1:
        scores = xp.where(xp.tri(queries, keys, diagonal, bool), scores, -np.inf)
    scores -= peak(scores, axis=(3,))
    np.exp(scores, out=scores)
    # A row's sum is at least the 1 of its largest score, unless it is 0.
    scores /= np.maximum(scores.sum(axis=3, keepdims=True), 1)
    return scores


def _through_softmax(weights: Array, g: Array, v: Array, keep: Array) -> Array:
    dweights = _against(g, v)
    if keep is not None:
        dweights *= keep
    return softmax_gradient(weights, dweights, axis=3)


@accelerated(work=_score_count)
def attend(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, *, scale: float, diagonal: int | None
) -> Array:
    weights = weigh(_against(q, k), mask, scale=scale, diagonal=diagonal)
    return _mix(weights if keep is None else weights * keep, v).astype(q.dtype, copy=False)


@accelerated(work=_score_count)
def attend_gradient(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, g: Array, *, scale: float, diagonal: int | None
) -> tuple[Array, Array, Array]:
    """Of q, k and v; in float32 for 16-bit floats, since those of k and v may be terms of a sum."""
    weights = weigh(_against(q, k), mask, scale=scale, diagonal=diagonal)
    dscores = _through_softmax(weights, g, v, keep)
    dscores *= scale
    kept = weights if keep is None else weights * keep
    dk = matmul(_grouped(dscores, k).swapaxes(2, 3), _grouped(q, k))
    return _mix(dscores, k), dk, matmul(_grouped(kept, v).swapaxes(2, 3), _grouped(g, v))


def scores_gradient(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, g: Array, **options: Any
) -> Array:
    """Which is that of an additive mask, before its broadcast axes are summed."""
    return _through_softmax(weigh(_against(q, k), mask, **options), g, v, keep)
