"""Scaling, the causal mask and the softmax of attention in one kernel."""

from __future__ import annotations

from shardwise.backend.buffers import contiguous
from shardwise.backend.devices import Array
from shardwise.kernels.cuda.launch import fits, over_rows


def weigh(scores: Array, mask: Array, *, scale: float, diagonal: int | None) -> Array:
    if mask is not None or not fits(scores):
        return NotImplemented
    scores, (queries, keys) = contiguous(scores), scores.shape[2:]
    numbers = float(scale), keys if diagonal is None else int(diagonal), queries
    over_rows("attention.weigh", (scores.dtype,), scores, *numbers, rows=scores.size // keys, columns=keys)
    return scores
