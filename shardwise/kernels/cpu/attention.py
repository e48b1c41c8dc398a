"""Attention in one loop: for a few queries at a time, both products and the softmax stay in the cache.

A causal tile of queries stops at the last key that it sees. Results lie in memory as (batch, positions,
heads, size), where the projections around attention read them without a copy.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import called, compiled, inlined
from shardwise.kernels.cpu.simd import (
    WIDTH,
    larger,
    largest_of,
    load,
    load_full,
    positions,
    singles,
    store_full,
    sum_of,
    where,
)
from shardwise.kernels.cpu.special import decay
from shardwise.kernels.cpu.tiles import ROWS, clear, copy_rows, multiply, padded, transpose
from shardwise.kernels.reference.casts import convert, dense

_SINGLE = np.dtype(np.float32)
_LOWEST = float(np.finfo(np.float32).min)
_NO_SUMS = np.empty((1, 1, 1, 0), _SINGLE)

Masks = tuple[Array, Array, Array]
"""A boolean mask, an additive one and dropout's. Absent ones are empty, so that one version serves all."""


@inlined
def _broadcast(mask: Array, batch: int, head: int, query: int) -> tuple[int, int, int]:
    batches, heads, queries, _ = mask.shape
    return min(batch, batches - 1), min(head, heads - 1), min(query, queries - 1)


@called
def _exponentiate(scores: Array, i: int, seen: int, scale: float, allowed: Array, added: Array) -> Any:
    """Turn row i into the numerators of its masked softmax. Returns its largest score, and their sum."""
    peaks = singles(_LOWEST)
    for at in range(0, seen, WIDTH):
        score = load_full(scores, i, at) * scale
        if len(allowed):
            score = where(load(allowed, at, 0) > 0, score, -np.inf)
        if len(added):
            score += load(added, at, 0)
        score = where(positions() < seen - at, score, -np.inf)
        store_full(scores, i, at, score)
        peaks = larger(peaks, score)
    peak, totals = largest_of(peaks), singles(0)
    for at in range(0, seen, WIDTH):
        term = decay(load_full(scores, i, at) - peak)
        store_full(scores, i, at, term)
        totals += term
    return peak, sum_of(totals)


@called
def _through_softmax(
    dweights: Array, exps: Array, i: int, seen: int, factor: float, scale: float, keep: Array, sums: Array
) -> None:
    """Turn row i of the kept weights' gradient into that of the unscaled scores."""
    products = singles(0)
    for at in range(0, seen, WIDTH):
        dweight = load_full(dweights, i, at)
        if len(keep):
            dweight *= load(keep, at, 0)
            store_full(dweights, i, at, dweight)
        products += load_full(exps, i, at) * dweight
    mean = sums[2] if len(sums) else sum_of(products) * factor
    for at in range(0, seen, WIDTH):
        store_full(
            dweights, i, at, load_full(exps, i, at) * (factor * scale) * (load_full(dweights, i, at) - mean)
        )


@called
def _weigh(
    scores: Array,
    dweights: Array,
    masks: Masks,
    all_sums: Array,
    origin: tuple[int, int, int],
    rows: int,
    keys: int,
    scale: float,
    diagonal: int,
) -> None:
    """Turn a tile's scores into the weights that dropout keeps; and `dweights`, unless it is empty."""
    batch, head, first = origin
    for i in range(rows):
        query = first + i
        seen = max(min(query + diagonal + 1, keys), 0)
        allowed = masks[0][_broadcast(masks[0], batch, head, query)]
        added = masks[1][_broadcast(masks[1], batch, head, query)]
        keep = masks[2][_broadcast(masks[2], batch, head, query)]
        sums = all_sums[_broadcast(all_sums, batch, head, query)]
        peak, total = _exponentiate(scores, i, seen, scale, allowed, added)
        factor = 0.0 if total == 0 else 1 / total
        if len(dweights):
            if len(sums):
                factor = math.exp(peak - sums[0]) / max(sums[1], 1.0)
            _through_softmax(dweights, scores, i, seen, factor, scale, keep, sums)
        elif len(sums):
            sums[0], sums[1] = peak, total
        for at in range(0, seen, WIDTH):
            weight = load_full(scores, i, at) * factor
            store_full(scores, i, at, weight * load(keep, at, 0) if len(keep) else weight)
        # A transposed product reads a strip past the last key, and adds what it finds there to later keys.
        for at in range(seen + -seen % WIDTH, keys + ROWS, WIDTH):
            store_full(scores, i, at, singles(0))
            if len(dweights):
                store_full(dweights, i, at, singles(0))


@partial(compiled, strided=7)
def _attend(
    out: Array,
    dk: Array,
    dv: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    masks: Masks,
    sums: Array,
    spare: Any,
    scale: float,
    diagonal: int,
) -> None:
    """The result or, unless `g` is empty, the gradients (q's in `out`). One loop compiles sooner.

    Unless its rows are empty, `sums` is that of `attend_part` or of its gradient.
    """
    queries, keys, keys_t, values, scores, mixed, slopes, dkeys, values_t, dvalues, dscores = spare
    (batches, heads, length, size), (_, kv_heads, count, value_size) = q.shape, v.shape
    group, height, backward = heads // kv_heads, len(scores) - ROWS, len(g) > 0
    for b in range(batches):
        for h in range(heads):
            if h % group == 0:
                copy_rows(keys, 0, k[b, h // group], 0, count, size)
                transpose(keys_t, keys, count, size)
                copy_rows(values, 0, v[b, h // group], 0, count, value_size)
                if backward:
                    transpose(values_t, values, count, value_size)
                    clear(dkeys)
                    clear(dvalues)
            for first in range(0, length, height):
                rows = min(height, length - first)
                seen = max(min(first + rows + diagonal, count), 0)
                copy_rows(queries, 0, q[b, h], first, rows, size)
                multiply(scores, queries, keys_t, rows, seen, size, False)
                if backward:
                    copy_rows(slopes, 0, g[b, h], first, rows, value_size)
                    multiply(dscores, slopes, values_t, rows, seen, value_size, False)
                _weigh(scores, dscores, masks, sums, (b, h, first), rows, seen, scale, diagonal)
                if backward:
                    multiply(dvalues, scores.T, slopes, seen, value_size, rows, True)
                    multiply(dkeys, dscores.T, queries, seen, size, rows, True)
                    multiply(mixed, dscores, keys, rows, size, seen, False)
                else:
                    multiply(mixed, scores, values, rows, value_size, seen, False)
                copy_rows(out[b, h], first, mixed, 0, rows, out.shape[3])
            if backward and h % group == group - 1:
                copy_rows(dk[b, h // group], 0, dkeys, 0, count, size)
                copy_rows(dv[b, h // group], 0, dvalues, 0, count, value_size)


def _masks(mask: Array, keep: Array, keys: int) -> Masks:
    allowed, added = np.empty((1, 1, 1, 0), bool), np.empty((1, 1, 1, 0), _SINGLE)
    keep = allowed if keep is None else buffers.contiguous(keep)
    if mask is None:
        return allowed, added, keep
    mask = mask if mask.shape[3] == keys else mask.repeat(keys, axis=3)
    return (
        (dense(mask, mask.dtype), added, keep)
        if mask.dtype == bool
        else (allowed, dense(mask, _SINGLE), keep)
    )


def _with_dense_rows(block: Array) -> Array:
    """Copying a read-only block costs less than compiling a version for it."""
    is_ready = block.dtype == _SINGLE and block.strides[3] == block.itemsize and block.flags.writeable
    return block if is_ready else convert(block, _SINGLE)


def _by_position(shape: tuple[int, ...]) -> Array:
    batches, heads, length, size = shape
    return buffers.empty((batches, length, heads, size), _SINGLE).swapaxes(1, 2)


def _spare(q: Array, v: Array, causal: bool, backward: bool) -> tuple[Array, ...]:
    size, (count, value_size) = q.shape[3], v.shape[2:]
    # Fewer queries skip more of what a causal mask hides; more make better use of each key.
    height = ROWS * (min(max(count // 32, 4), 8) if causal else 8)
    shapes = [(height, size), (count, size), (size, count), (count, value_size), (height, count)]
    shapes.append((height, max(size, value_size)))
    if not backward:
        return (*padded(*shapes), *[np.empty((0, 0), _SINGLE)] * 5)
    shapes += [(height, value_size), (count, size), (value_size, count), (count, value_size), (height, count)]
    return tuple(padded(*shapes))


def _run(
    results: Any,
    blocks: Any,
    mask: Array,
    keep: Array,
    scale: float,
    diagonal: int | None,
    sums: Array = _NO_SUMS,
) -> None:
    q, k, v, g = map(_with_dense_rows, blocks)
    count, spare = k.shape[2], _spare(q, v, diagonal is not None, len(g) > 0)
    _attend(
        *results,
        q,
        k,
        v,
        g,
        _masks(mask, keep, count),
        sums,
        spare,
        scale,
        count if diagonal is None else diagonal,
    )


def _takes(q: Array, k: Array) -> bool:
    """A few queries would not repay copying the keys."""
    return q.itemsize <= 4 and k.size > 0 and q.shape[2] >= ROWS


def attend(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, *, scale: float, diagonal: int | None
) -> Any:
    if not _takes(q, k):
        return NotImplemented
    out = _by_position((*q.shape[:3], v.shape[3]))
    none = out[:0]
    _run((out, none, none), (q, k, v, none), mask, keep, scale, diagonal)
    return dense(out.swapaxes(1, 2), q.dtype).swapaxes(1, 2)


def attend_gradient(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, g: Array, *, scale: float, diagonal: int | None
) -> Any:
    if not _takes(q, k):
        return NotImplemented
    results = tuple([_by_position(block.shape) for block in (q, k, v)])
    _run(results, (q, k, v, g), mask, keep, scale, diagonal)
    return results


def attend_part(
    q: Array, k: Array, v: Array, mask: Array, keep: Array, *, scale: float, diagonal: int | None
) -> Any:
    if not _takes(q, k):
        return NotImplemented
    out, sums = _by_position((*q.shape[:3], v.shape[3])), np.empty((*q.shape[:3], 2), _SINGLE)
    none = out[:0]
    _run((out, none, none), (q, k, v, none), mask, keep, scale, diagonal, sums)
    return out, sums


def attend_part_gradient(
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    keep: Array,
    g: Array,
    sums: Array,
    *,
    scale: float,
    diagonal: int | None,
) -> Any:
    if not _takes(q, k):
        return NotImplemented
    results = tuple([_by_position(block.shape) for block in (q, k, v)])
    _run(results, (q, k, v, g), mask, keep, scale, diagonal, buffers.copy(sums))
    return results
