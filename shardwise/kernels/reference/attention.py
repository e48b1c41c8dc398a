"""Attention on blocks of shape (batch, heads, positions, size).

Each key-value head serves an equal run of query heads. Query i sees the keys up to i + `diagonal`, or all
if that is None. `mask` (boolean or additive) broadcasts against the scores, and `keep` (for dropout) has
their shape; either may be None. The gradient computes the weights again, so they are never stored.
Scores exist for a band of queries at a time, so memory is linear in the sequence.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import working_dtype
from shardwise.kernels.reference import random
from shardwise.kernels.reference.activations import peak, softmax_gradient, widened
from shardwise.kernels.reference.products import matmul
from shardwise.kernels.registry import accelerated
from shardwise.layout import Box, Shape

# Tall enough for efficient products. A causal band also skips the keys after its last query.
BAND_QUERIES = 256
_WHOLE = (slice(None),) * 4


@dataclass(frozen=True)
class Survivors:
    """The block `box` of dropout's mask. Slicing draws that part, so the whole of it never exists."""

    key: Array
    threshold: Any
    whole: Shape
    box: Box

    def of_heads(self, heads: slice) -> Survivors:
        return replace(self, box=(self.box[0], self.box[1][heads], *self.box[2:]))

    def __getitem__(self, cuts: tuple[slice, ...]) -> Array:
        box = tuple(held[cut] for held, cut in zip(self.box, cuts, strict=True))
        return random.draw(random.bernoulli, self.key, (self.threshold,), self.whole, box, np.dtype(bool))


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


def _masked(scores: Array, mask: Array, *, scale: float, diagonal: int | None) -> Array:
    xp, (queries, keys) = array_module(scores), scores.shape[2:]
    scores *= scale
    if mask is not None and mask.dtype.kind == "b":
        scores = xp.where(mask, scores, -np.inf)
    elif mask is not None:
        scores += widened(mask)
    if diagonal is not None and diagonal < keys - 1:
        scores = xp.where(xp.tri(queries, keys, diagonal, bool), scores, -np.inf)
    return scores


@accelerated(work=lambda *_: 0)
def weigh(scores: Array, mask: Array, *, scale: float, diagonal: int | None) -> Array:
    """The masked softmax of `scores`, which may be overwritten. A query that sees no key gets zeros."""
    scores = _masked(scores, mask, scale=scale, diagonal=diagonal)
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


def _bands(
    q: Array, k: Array, v: Array, mask: Array, keep: Any, diagonal: int | None
) -> Iterator[tuple[slice, slice, tuple[Array, ...], int | None]]:
    """For each band: its queries, the keys that they see, its part of each operand, and its diagonal."""
    # Once, or each band's products would copy them.
    k, v = (buffers.contiguous(x, working_dtype(x.dtype)) for x in (k, v))
    for first in range(0, q.shape[2], BAND_QUERIES):
        rows = slice(first, first + BAND_QUERIES)
        seen = slice(None if diagonal is None else max(rows.stop + diagonal, 1))
        its_mask = None if mask is None else mask[:, :, rows if mask.shape[2] > 1 else slice(None), seen]
        its_keep = None if keep is None else keep[:, :, rows, seen]
        operands = (q[:, :, rows], k[:, :, seen], v[:, :, seen], its_mask, its_keep)
        yield rows, seen, operands, None if diagonal is None else diagonal + first


def in_bands(
    kernel: Callable[..., Array], q: Array, k: Array, v: Array, mask: Array, keep: Any, **options: Any
) -> Array:
    """`kernel` has the arguments of `attend`. Here, `keep` may be Survivors."""
    if q.shape[2] <= BAND_QUERIES:
        return kernel(q, k, v, mask, _whole(keep), **options).astype(q.dtype, copy=False)
    out = buffers.empty_like(q, (*q.shape[:3], v.shape[3]))
    for rows, _, operands, diagonal in _bands(q, k, v, mask, keep, options["diagonal"]):
        out[:, :, rows] = kernel(*operands, scale=options["scale"], diagonal=diagonal)
    return out


def gradient_in_bands(
    kernel: Callable[..., Any], q: Array, k: Array, v: Array, mask: Array, keep: Any, g: Array, **options: Any
) -> tuple[Array, Array, Array]:
    if q.shape[2] <= BAND_QUERIES:
        return kernel(q, k, v, mask, _whole(keep), g, **options)
    dq, dk, dv = (array_module(q).zeros(x.shape, working_dtype(q.dtype)) for x in (q, k, v))
    for rows, seen, operands, diagonal in _bands(q, k, v, mask, keep, options["diagonal"]):
        terms = kernel(*operands, g[:, :, rows], scale=options["scale"], diagonal=diagonal)
        for total, term in zip((dq[:, :, rows], dk[:, :, seen], dv[:, :, seen]), terms, strict=True):
            total += term
    return dq, dk, dv


def _whole(keep: Any) -> Array:
    return None if keep is None else keep[_WHOLE]


def _attend_band(q: Array, k: Array, v: Array, mask: Array, keep: Array, **options: Any) -> Array:
    weights = weigh(_against(q, k), mask, **options)
    return _mix(weights if keep is None else weights * keep, v)


def _band_gradient(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, g: Array, *, scale: float, diagonal: int | None
) -> tuple[Array, Array, Array]:
    weights = weigh(_against(q, k), mask, scale=scale, diagonal=diagonal)
    return _from_scores(q, k, keep, g, v, weights, _through_softmax(weights, g, v, keep), scale)


def _from_scores(
    q: Array, k: Array, keep: Array, g: Array, v: Array, weights: Array, dscores: Array, scale: float
) -> tuple[Array, Array, Array]:
    dscores *= scale
    kept = weights if keep is None else weights * keep
    dk = matmul(_grouped(dscores, k).swapaxes(2, 3), _grouped(q, k))
    return _mix(dscores, k), dk, matmul(_grouped(kept, v).swapaxes(2, 3), _grouped(g, v))


@accelerated(work=_score_count)
def attend(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, *, scale: float, diagonal: int | None
) -> Array:
    return in_bands(_attend_band, q, k, v, mask, keep, scale=scale, diagonal=diagonal)


@accelerated(work=_score_count)
def attend_gradient(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, g: Array, *, scale: float, diagonal: int | None
) -> tuple[Array, Array, Array]:
    """Of q, k and v; in float32 for 16-bit floats, since those of k and v may be terms of a sum."""
    return gradient_in_bands(_band_gradient, q, k, v, mask, keep, g, scale=scale, diagonal=diagonal)


def scores_gradient(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, g: Array, **options: Any
) -> Array:
    """Which is that of an additive mask, before its broadcast axes are summed."""
    return _through_softmax(weigh(_against(q, k), mask, **options), g, v, _whole(keep))


@accelerated(work=_score_count)
def attend_part(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, **options: Any
) -> tuple[Array, Array]:
    """Attention to some keys, unrounded; and each query's largest score and sum of exp(score - that)."""
    weights = _masked(_against(q, k), mask, **options)
    weights -= (largest := peak(weights, axis=(3,)))
    total = np.exp(weights, out=weights).sum(axis=3, keepdims=True)
    if keep is not None:
        weights *= keep
    return _mix(weights, v) / np.maximum(total, 1), np.concatenate([largest, total], axis=3)


def merge_parts(out: Array, sums: Array, part: Array, its_sums: Array) -> None:
    """Make `out` and `sums` those of their keys and the part's together."""
    largest = np.maximum(sums[..., :1], its_sums[..., :1])
    old, new = (pair[..., 1:] * np.exp(pair[..., :1] - largest) for pair in (sums, its_sums))
    sums[..., :1], sums[..., 1:] = largest, old + new
    total = np.maximum(old + new, 1)
    out *= old / total
    part *= new / total
    out += part


@accelerated(work=_score_count)
def attend_part_gradient(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, g: Array, sums: Array, **options: Any
) -> tuple[Array, Array, Array]:
    """The terms for some keys. `sums` are those over all keys, and then each query's sum of g * out."""
    weights = _masked(_against(q, k), mask, **options)
    weights -= sums[..., :1]
    np.exp(weights, out=weights)
    weights /= np.maximum(sums[..., 1:2], 1)
    dscores = _against(g, v)
    if keep is not None:
        dscores *= keep
    dscores -= sums[..., 2:]
    dscores *= weights
    return _from_scores(q, k, keep, g, v, weights, dscores, options["scale"])
