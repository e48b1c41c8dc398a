"""The packed product for AVX-512. It packs a small block of x at a time, again for each panel of y."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import compiled, inlined
from shardwise.kernels.cpu.registers import (
    ROWS,
    even_piece,
    store_clipped,
    tile_of,
    transpose_square,
    whole,
)
from shardwise.kernels.cpu.simd import WIDTH, load_full, prefetch_far, store_full

COLUMNS = 4 * WIDTH
"""A tile of sums takes 24 registers, and 10 loads a step. The 14 of a 12 x 32 tile would bound its speed."""

# Between the rows of a block. An odd number of cache lines spreads them over the cache's sets.
_ROW_STRIDE = 13 * WIDTH
zero_tile, add_outer = tile_of(COLUMNS, (_ROW_STRIDE, 1))

# A block of x is _HEIGHT x _DEPTH, and a panel of y _DEPTH x _BREADTH: under half of a 1 MiB cache.
_HEIGHT, _DEPTH, _BREADTH = 8 * ROWS, 12 * WIDTH, 8 * COLUMNS
_SHARE = _DEPTH // WIDTH
_UNROLLED = 4


@inlined
def _copy_square(out: Array, i: int, j: int, x: Array, flipped: bool, row: int, at: int) -> None:
    """From `x` at (row, at), transposed if `flipped`. Past the edges of `x` there are zeros."""
    if row + WIDTH > x.shape[0] or at + WIDTH > x.shape[1]:
        for a in range(WIDTH):
            for b in range(WIDTH):
                value = x[row + a, at + b] if row + a < x.shape[0] and at + b < x.shape[1] else 0
                out[i + (b if flipped else a), j + (a if flipped else b)] = value
    elif flipped:
        transpose_square(out, i, j, x, row, at)
    else:
        for a in range(WIDTH):
            store_full(out, i + a, j, load_full(x, row + a, at))


@inlined
def _pack_block(block: Array, x: Array, flipped: bool, top: int, first: int, rows: int, depth: int) -> None:
    for i in range(0, rows, WIDTH):
        for k in range(0, depth, WIDTH):
            row, at = (first + k, top + i) if flipped else (top + i, first + k)
            _copy_square(block, i, k, x, flipped, row, at)


@inlined
def _pack_panel(panel: Array, y: Array, flipped: bool, first: int, left: int, depth: int, width: int) -> None:
    """Into strips of COLUMNS columns, in the order of y's memory."""
    top, start, rows, length = (left, first, width, depth) if flipped else (first, left, depth, width)
    for down in range(0, rows, WIDTH):
        for across in range(0, length, WIDTH):
            k, j = (across, down) if flipped else (down, across)
            _copy_square(panel[j // COLUMNS], k, j % COLUMNS, y, flipped, top + down, start + across)


@inlined
def _share(factor: Array, depth_first: bool, start: int, first: int, extent: int, number: int) -> Any:
    """One of `extent` shares of _SHARE cache lines in a block or panel: its start, and their distance."""
    stride, number = factor.strides[0] // factor.itemsize, min(max(number, 0), extent - 1)
    if depth_first:
        down, across = divmod(number, extent // WIDTH)
        return (first + down * _SHARE) * stride + start + across * WIDTH, stride
    return (start + number) * stride + first, WIDTH


@inlined
def _sum_tile(
    xs: Array, ys: Array, depth: int, out: Array, place: int, x: Array, y: Array, shares: Any
) -> Any:
    """Meanwhile it fetches the tile at `place` in `out`, and shares of `x` and `y`. A burst would stall."""
    tile, k = zero_tile(), 0
    (x_line, x_distance), (y_line, y_distance), (other_y_line, _), y_is_due = shares
    stretch = max(depth // (ROWS * _UNROLLED), 1) * _UNROLLED
    while k < depth:
        # Where rows are not aligned, the tile before has fetched their first line.
        for at in range(WIDTH - 1, COLUMNS, WIDTH):
            prefetch_far(out, place + at)
        for _ in range(_SHARE // ROWS):
            prefetch_far(x, x_line)
            if y_is_due:
                prefetch_far(y, y_line)
                prefetch_far(y, other_y_line)
            x_line, y_line, other_y_line = x_line + x_distance, y_line + y_distance, other_y_line + y_distance
        place, end = place + out.shape[1], min(k + stretch, depth)
        while k < end:
            for step in range(_UNROLLED):
                tile = add_outer(tile, xs, ys, k + step)
            k += _UNROLLED
    return tile


@partial(compiled, strided=2)
def _multiply(x: Array, y: Array, flip_x: bool, flip_y: bool, out: Array, adds: bool, scratch: Any) -> None:
    (block, panel, spare), (height, breadth), inner = scratch, out.shape, y.shape[1] if flip_y else len(y)
    usual_width, usual_depth = even_piece(breadth, _BREADTH, COLUMNS), even_piece(inner, _DEPTH, WIDTH)
    for left in range(0, breadth, usual_width):
        width = whole(min(usual_width, breadth - left), COLUMNS)
        for first in range(0, inner, usual_depth):
            depth = min(usual_depth, inner - first)
            _pack_panel(panel, y, flip_y, first, left, depth, width)
            # The next panel is fetched during this one's last tiles, or the cache would lose it again.
            due = usual_width - 2 * -(-height // ROWS) * (width // COLUMNS)
            next_left, next_first = (left, first + depth) if first + depth < inner else (left + width, 0)
            for top in range(0, height, _HEIGHT):
                rows, done = whole(min(_HEIGHT, height - top), ROWS), 0
                _pack_block(block, x, flip_x, top, first, rows, depth)
                for i in range(top, top + rows, ROWS):
                    for j in range(left, left + width, COLUMNS):
                        xs, ys = block[i - top :], panel[(j - left) // COLUMNS]
                        shares = (
                            _share(x, flip_x, top + _HEIGHT, first, _HEIGHT, done),
                            _share(y, not flip_y, next_left, next_first, usual_width, due),
                            _share(y, not flip_y, next_left, next_first, usual_width, due + 1),
                            due >= -1,
                        )
                        tile = _sum_tile(xs, ys, depth, out, i * breadth + j, x, y, shares)
                        store_clipped(out, i, j, tile, adds or first > 0, spare)
                        done, due = done + 1, due + 2


def multiply(x: Array, y: Array, flip_x: bool, flip_y: bool, out: Array, adds: bool) -> None:
    # One piece of the pool's memory, which is aligned. The spare tile lies below the block.
    block_size = (_HEIGHT + ROWS) * _ROW_STRIDE
    memory = buffers.empty((block_size + _DEPTH * _BREADTH,), np.float32)
    block, panel = (
        memory[:block_size].reshape(-1, _ROW_STRIDE),
        memory[block_size:].reshape(-1, _DEPTH, COLUMNS),
    )
    _multiply(x, y, flip_x, flip_y, out, adds, (block, panel, block[_HEIGHT:]))
