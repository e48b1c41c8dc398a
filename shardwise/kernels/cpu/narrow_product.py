"""The packed product for AVX2. It packs each factor once: a tall slab of x, and then y panel by panel."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import called, compiled, inlined
from shardwise.kernels.cpu.registers import (
    HALF,
    ROWS,
    even_piece,
    move_half_square,
    store_clipped,
    store_tile,
    tile_of,
)
from shardwise.kernels.cpu.simd import WIDTH, prefetch, prefetch_far

COLUMNS = WIDTH
"""A tile of sums takes 12 of the 16 registers."""

zero_tile, add_outer = tile_of(COLUMNS, (1, ROWS))

# A slab of x is at most _HEIGHT x _DEPTH. A panel of y and the next one fit in a 256 KiB cache.
_HEIGHT, _DEPTH, _PANEL_ELEMENTS = 256 * ROWS, 256, 2**15
_UNROLLED = 4
# What a tile fetches of the next panel.
_SHARE = 4 * WIDTH


@inlined
def _pack_square(strip: Array, k: int, j: int, factor: Array, flipped: bool, row: int, at: int) -> None:
    """Past the factor's edges there are zeros. A strip narrower than a square spills into its next row."""
    if row + HALF <= factor.shape[0] and at + HALF <= factor.shape[1]:
        move_half_square(strip, k, j, factor, row, at, flipped)
        return
    for down in range(HALF):
        for across in range(min(HALF, strip.shape[1])):
            a, b = (row + across, at + down) if flipped else (row + down, at + across)
            strip[k + down, j + across] = factor[a, b] if a < factor.shape[0] and b < factor.shape[1] else 0


@called
def _pack(strips: Array, factor: Array, flipped: bool, first: int, start: int, depth: int) -> None:
    """Each strip gets its columns of `depth` rows, from (first, start) on, in the order of the memory."""
    width = strips.shape[2]
    if flipped:
        for n in range(len(strips)):
            for j in range(0, width, HALF):
                row = start + n * width + j
                for k in range(0, depth, HALF):
                    # Two squares share their cache lines, and each asks for half of those below.
                    for below in range(HALF // 2):
                        prefetch(factor[row + HALF + below + k % WIDTH // 2], first + k // WIDTH * WIDTH)
                    _pack_square(strips[n], k, j, factor, True, row, first + k)
        return
    for k in range(0, depth, HALF):
        for n in range(len(strips)):
            at = start + n * width
            if n * width % WIDTH < width:
                for below in range(HALF):
                    prefetch(factor[first + k + HALF + below], at)
            for j in range(0, width, HALF):
                _pack_square(strips[n], k, j, factor, False, first + k, at + j)


@inlined
def _shares(factor: Array, flipped: bool, corner: Any, extents: Any, number: int, tiles: int) -> Any:
    """What the `number`th row of tiles fetches of a panel: its first share's start, and their distance."""
    (top, start), (rows, length) = (corner[::-1], extents[::-1]) if flipped else (corner, extents)
    down, across = divmod(number, -(-length // _SHARE))
    stride = factor.strides[0] // factor.itemsize
    if down * tiles >= rows:
        return top * stride + start, 0
    return (top + down * tiles) * stride + start + across * _SHARE, stride


@inlined
def _sum_tile(xs: Array, ys: Array, depth: int) -> Any:
    tile, k = zero_tile(), 0
    while True:
        for step in range(_UNROLLED):
            tile = add_outer(tile, xs, ys, k + step)
        k += _UNROLLED
        if k >= depth:
            return tile


@called
def _whole_tiles(
    out: Array, i: int, left: int, xs: Array, panel: Array, depth: int, adds: bool, y: Array, shares: Any
) -> None:
    """A tile is brief, so this loop is kept apart from the edges: all that it needs stays in registers."""
    at, distance = shares
    for n in range(len(panel)):
        j = left + n * COLUMNS
        # Where rows are not aligned, the tile before has fetched their first line.
        for row in range(i, i + ROWS):
            prefetch(out, row * out.shape[1] + j + COLUMNS - 1)
        for line in range(0, _SHARE, WIDTH):
            prefetch_far(y, at + n * distance + line)
        store_tile(out, i, j, _sum_tile(xs, panel[n], depth), adds)


@partial(compiled, strided=2)
def _multiply(x: Array, y: Array, flip_x: bool, flip_y: bool, out: Array, adds: bool, scratch: Any) -> None:
    (slabs, panels, spare), (height, breadth), inner = scratch, out.shape, y.shape[1] if flip_y else len(y)
    usual_depth, width = slabs.shape[1] - 1, len(panels) * COLUMNS
    for top in range(0, height, len(slabs) * ROWS):
        slab = slabs[: -(-(height - top) // ROWS)]
        for first in range(0, inner, usual_depth):
            depth, is_added = min(usual_depth, inner - first), adds or first > 0
            _pack(slab, x, not flip_x, first, top, depth)
            for left in range(0, breadth, width):
                panel = panels[: -(-(breadth - left) // COLUMNS)]
                _pack(panel, y, flip_y, first, left, depth)
                next_corner = (first, left + width) if left + width < breadth else (first + depth, 0)
                for strip in range(len(slab)):
                    i, xs = top + strip * ROWS, slab[strip]
                    inside = panel[: (breadth - left) // COLUMNS if i + ROWS <= height else 0]
                    shares = _shares(y, flip_y, next_corner, (depth, width), strip, len(panels))
                    _whole_tiles(out, i, left, xs, inside, depth, is_added, y, shares)
                    for n in range(len(inside), len(panel)):
                        tile = _sum_tile(xs, panel[n], depth)
                        store_clipped(out, i, left + n * COLUMNS, tile, is_added, spare)


def multiply(x: Array, y: Array, flip_x: bool, flip_y: bool, out: Array, adds: bool) -> None:
    depth = even_piece(y.shape[1] if flip_y else len(y), _DEPTH, HALF)
    height = even_piece(len(out), _HEIGHT, ROWS)
    width = even_piece(out.shape[1], _PANEL_ELEMENTS // depth // COLUMNS * COLUMNS, COLUMNS)
    # A strip has a row to spare, for what spills. All products ask for one size, which the pool can reuse.
    rows = depth + 1
    memory = buffers.empty((2 * _PANEL_ELEMENTS + _HEIGHT * (_DEPTH + 1) + ROWS * COLUMNS,), np.float32)
    panels = memory[: rows * width].reshape(-1, rows, COLUMNS)
    slabs = memory[rows * width : rows * (width + height)].reshape(-1, rows, ROWS)
    _multiply(x, y, flip_x, flip_y, out, adds, (slabs, panels, memory[-ROWS * COLUMNS :].reshape(ROWS, -1)))
