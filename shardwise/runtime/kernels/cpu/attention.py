"""Attention in tiles whose scores stay in the cache: BLAS on views of the heads, and one loop between.

A causal tile stops at the last key that its queries see. Results lie in memory as (batch, positions, heads,
size), where the projections around attention read them without a copy.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array
from shardwise.runtime.kernels.casts import convert
from shardwise.runtime.kernels.cpu.jit import compiled
from shardwise.runtime.kernels.cpu.lanes import (
    WIDTH,
    larger,
    largest_of,
    load,
    positions,
    singles,
    store,
    sum_of,
    where,
)
from shardwise.runtime.kernels.cpu.special import decay
from shardwise.runtime.kernels.products import for_blas

_SINGLE = np.dtype(np.float32)
_LOWEST = float(np.finfo(np.float32).min)
_TILE_SCORES = 2**16
_TILE_QUERIES = 64, 256


@compiled
def _weigh(
    scores: Array,
    dweights: Array,
    allowed: Array,
    added: Array,
    keep: Array,
    origin: tuple[int, int, int, int],
    scale: float,
    diagonal: int,
) -> None:
    """Turn a tile's scores into the weights that dropout keeps, and their gradient into the scores'."""
    first_batch, first_head, head_step, first_query = origin
    batches, heads, queries, keys = scores.shape
    for b, h, i in np.ndindex(batches, heads, queries):
        row = scores[b, h, i]
        batch, head, query = first_batch + b, first_head + h * head_step, first_query + i
        seen = max(min(query + diagonal + 1, keys), 0)
        peaks = singles(_LOWEST)
        for at in range(0, seen, WIDTH):
            score = load(row, at, 0) * scale
            if allowed is not None:
                may = allowed[batch % allowed.shape[0], head % allowed.shape[1], query % allowed.shape[2]]
                score = where(load(may, at, 0) > 0, score, -np.inf)
            if added is not None:
                score += load(
                    added[batch % added.shape[0], head % added.shape[1], query % added.shape[2]], at, 0
                )
            score = where(positions() < seen - at, score, -np.inf)
            store(row, at, score)
            peaks = larger(peaks, score)
        peak, totals, products = largest_of(peaks), singles(0), singles(0)
        for at in range(0, seen, WIDTH):
            term = decay(load(row, at, -np.inf) - peak)
            store(row, at, term)
            totals += term
            if dweights is not None:
                dweight = load(dweights[b, h, i], at, 0)
                if keep is not None:
                    dweight *= load(keep[batch, head, query], at, 0)
                    store(dweights[b, h, i], at, dweight)
                products += term * dweight
        total = sum_of(totals)
        factor = 0.0 if total == 0 else 1 / total
        mean = sum_of(products) * factor
        for at in range(0, keys, WIDTH):
            weight = load(row, at, 0) * factor if at < seen else singles(0)
            if dweights is not None:
                store(dweights[b, h, i], at, weight * (load(dweights[b, h, i], at, 0) - mean) * scale)
            if keep is not None:
                weight *= load(keep[batch, head, query], at, 0)
            store(row, at, weight)


class _Tile(NamedTuple):
    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    origin: tuple[int, int, int, int]
    is_first: bool
    """Of the tiles of its key-value heads. That one spans all keys."""


def _tiles(q: Array, k: Array, diagonal: int | None) -> Iterator[_Tile]:
    (batches, heads, queries), (kv_heads, keys) = q.shape[:3], k.shape[1:3]
    group, (fewest, most) = heads // kv_heads, _TILE_QUERIES
    # Fewer queries skip more of what a causal mask hides; more make BLAS faster.
    height = min(queries, most if diagonal is None else min(max(keys // 8 // WIDTH * WIDTH, fewest), most))
    matrices = max(_TILE_SCORES // (height * keys), 1)
    batch_step, head_step = max(matrices // kv_heads, 1), min(matrices, kv_heads)
    starts = range(0, queries, height)[::-1]
    for b in range(0, batches, batch_step):
        batch = slice(b, b + batch_step)
        for h in range(0, kv_heads, head_step):
            for member in range(group):
                members = slice(h * group + member, (h + head_step) * group, group)
                for i in starts:
                    is_first = not member and i == starts[0]
                    seen = keys if diagonal is None or is_first else max(i + height + diagonal, 0)
                    yield _Tile(
                        (batch, members, slice(i, i + height)),
                        (batch, slice(h, h + head_step), slice(0, seen)),
                        (b, members.start, group, i),
                        is_first,
                    )


def _masks(mask: Array, keep: Array, keys: int) -> tuple[Array, Array, Array]:
    """The boolean mask, the additive one and dropout's, each with dense rows."""
    keep = None if keep is None else buffers.contiguous(keep)
    if mask is None:
        return None, None, keep
    mask = mask if mask.shape[3] == keys else mask.repeat(keys, axis=3)
    if mask.dtype == bool:
        return buffers.contiguous(mask), None, keep
    return None, buffers.contiguous(mask, _SINGLE), keep


def _by_position(shape: tuple[int, ...]) -> Array:
    batches, heads, length, size = shape
    return buffers.empty((batches, length, heads, size), _SINGLE).swapaxes(1, 2)


def _against(x: Array, y: Array) -> Array:
    return np.matmul(x, y.swapaxes(2, 3), out=buffers.empty((*x.shape[:3], y.shape[2]), _SINGLE))


def _takes(q: Array, k: Array) -> bool:
    return q.dtype.itemsize <= 4 and k.size > 0


def attend(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, *, scale: float, diagonal: int | None
) -> Any:
    if not _takes(q, k):
        return NotImplemented
    dtype, masks = q.dtype, _masks(mask, keep, k.shape[2])
    q, k, v = (for_blas(block, _SINGLE) for block in (q, k, v))
    out = _by_position((*q.shape[:3], v.shape[3]))
    for tile in _tiles(q, k, diagonal):
        weights = _against(q[tile.queries], k[tile.keys])
        _weigh(weights, None, *masks, tile.origin, scale, k.shape[2] if diagonal is None else diagonal)
        np.matmul(weights, v[tile.keys], out=out[tile.queries])
    return out if dtype == _SINGLE else convert(out.swapaxes(1, 2), dtype).swapaxes(1, 2)


def attend_gradient(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, g: Array, *, scale: float, diagonal: int | None
) -> Any:
    if not _takes(q, k):
        return NotImplemented
    masks = _masks(mask, keep, k.shape[2])
    q, k, v, g = (for_blas(block, _SINGLE) for block in (q, k, v, g))
    dq, dk, dv = (_by_position(block.shape) for block in (q, k, v))
    for tile in _tiles(q, k, diagonal):
        queries, keys, g_tile = q[tile.queries], k[tile.keys], g[tile.queries]
        weights, dscores = _against(queries, keys), _against(g_tile, v[tile.keys])
        _weigh(weights, dscores, *masks, tile.origin, scale, k.shape[2] if diagonal is None else diagonal)
        np.matmul(dscores, keys, out=dq[tile.queries])
        for total, left, right in ((dk[tile.keys], dscores, queries), (dv[tile.keys], weights, g_tile)):
            if tile.is_first:
                np.matmul(left.swapaxes(2, 3), right, out=total)
            else:
                total += np.matmul(left.swapaxes(2, 3), right, out=buffers.empty_like(total))
    return dq, dk, dv
