"""Grouping integer keys, and sums over groups of rows. Every sum is taken in a fixed order."""

from __future__ import annotations

import math

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.kernels.reference.rows import add_to_rows
from shardwise.kernels.registry import accelerated

# Rows are picked this many elements at a time, so that memory does not grow with the number of picks.
_PICKED_AT_ONCE = 2**16


def zeros_like(model: Array, shape: tuple[int, ...], dtype: np.dtype | None = None) -> Array:
    block = buffers.empty_like(model, shape, dtype)
    block.fill(0)
    return block


def stable_order(keys: Array, bound: int) -> Array:
    """The stable argsort of flat keys from 0 to below `bound`."""
    bits = max(keys.size - 1, 0).bit_length()
    if not isinstance(keys, np.ndarray):
        return keys.argsort()
    if bound <= 2**16 or bound << bits >= 2**63:
        return keys.astype(np.min_scalar_type(bound - 1 if bound else 0)).argsort(kind="stable")
    # NumPy sorts values several times faster than it sorts indices.
    packed = keys.astype(np.int64, copy=False) << bits | np.arange(keys.size)
    packed.sort()
    return packed & (1 << bits) - 1


def run_starts(*columns: Array) -> Array:
    """Whether each position is the first, or differs from the one before it in any column."""
    starts = array_module(columns[0]).ones(len(columns[0]), bool)
    starts[1:] = columns[0][1:] != columns[0][:-1]
    for column in columns[1:]:
        starts[1:] |= column[1:] != column[:-1]
    return starts


def distinct(keys: Array, bound: int) -> tuple[Array, Array]:
    """The different flat keys, in order, and the place of each key among them."""
    xp = array_module(keys)
    if bound <= 8 * keys.size:
        is_used = xp.zeros(bound, bool)
        is_used[keys] = True
        found, places = xp.flatnonzero(is_used), xp.empty(bound, np.int64)
        places[found] = xp.arange(len(found))
        return found, places[keys]
    order = stable_order(keys, bound)
    in_order, places = keys[order], xp.empty(keys.size, np.int64)
    starts = run_starts(in_order)
    places[order] = starts.cumsum() - 1
    return in_order[starts], places


def picked(block: Array, places: tuple[Array, ...]) -> Array:
    """`block[places]`, for flat places that are in range."""
    if len(places) > 1 or not isinstance(block, np.ndarray) or not block.flags.c_contiguous or not block.size:
        return block[places]
    found = buffers.empty_like(block, (len(places[0]), *block.shape[1:]))
    return block.take(places[0], 0, found, "clip")


def put_rows(table: Array, places: Array, rows: Array) -> None:
    """table[places] = rows, for C-contiguous rows of the table's dtype."""
    if not isinstance(table, np.ndarray) or not table.flags.c_contiguous or not rows.size:
        table[places] = rows
        return
    # NumPy copies a row sooner if it takes it for one element.
    row = np.dtype((np.void, rows[0].nbytes))
    table.view(row).put(places, rows.view(row), "clip")


def _stretches(count: int, width: int) -> list[slice]:
    length = max(_PICKED_AT_ONCE // max(width, 1), 1)
    return [slice(start, start + length) for start in range(0, count, length)]


@accelerated(work=lambda total, places, *_: places.size * total.shape[1])
def add_picked(total: Array, places: Array, source: Array, picks: Array, weights: Array | None) -> Array:
    """total[places] += weights * source[picks], for matrices; `total` is C-contiguous."""
    for some in _stretches(len(places), total.shape[1]):
        terms = source[picks[some]].astype(total.dtype, copy=False)
        terms = terms if weights is None else terms * weights[some, None].astype(total.dtype)
        add_to_rows(total, places[some], terms, first=0, skip=None)
    return total


def picked_dots(first: Array, places: Array, second: Array, picks: Array, dtype: np.dtype) -> Array:
    """The product of each row of first[places] with its row of second[picks]."""
    dots = buffers.empty_like(first, (len(places),), dtype)
    for some in _stretches(len(places), first.shape[1]):
        dots[some] = (first[places[some]].astype(dtype) * second[picks[some]].astype(dtype)).sum(axis=1)
    return dots


def as_matrix(block: Array) -> Array:
    return block.reshape(len(block), math.prod(block.shape[1:]))
