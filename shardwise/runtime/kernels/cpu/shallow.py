"""total += x.T @ y for few rows. It walks `total` once, in order, and fetches it ahead of the arithmetic."""

from __future__ import annotations

import numpy as np

from shardwise.comm.devices import Array
from shardwise.runtime.kernels.cpu.jit import compiled
from shardwise.runtime.kernels.cpu.lanes import WIDTH, load_full, prefetch, singles, store_full
from shardwise.runtime.kernels.cpu.tiles import ROWS, padded

# So many columns of y are packed at a time, which keeps them in the second-level cache.
_PANEL = 32 * WIDTH


@compiled
def _add_product(total: Array, x: Array, y: Array, strips: Array, panel: Array, width: int) -> None:
    """Whole tiles only. A row of `strips` gets ROWS columns of x, and one of `panel` WIDTH columns of y."""
    for k in range(len(x)):
        for strip in range(len(strips)):
            for row in range(ROWS):
                strips[strip, k * ROWS + row] = x[k, strip * ROWS + row]
    for first in range(0, width, _PANEL):
        tiles = min(_PANEL, width - first) // WIDTH
        for k in range(len(x)):
            for tile in range(tiles):
                store_full(panel, tile, k * WIDTH, load_full(y, k, first + tile * WIDTH))
        for strip in range(len(strips)):
            xs, i = strips[strip], strip * ROWS
            for tile in range(tiles):
                j = first + tile * WIDTH
                for row in range(ROWS):
                    prefetch(total[i + ROWS + row], j)
                s0 = s1 = s2 = s3 = s4 = s5 = singles(0)
                for k in range(len(x)):
                    factor, at = load_full(panel, tile, k * WIDTH), k * ROWS
                    s0 += xs[at] * factor
                    s1 += xs[at + 1] * factor
                    s2 += xs[at + 2] * factor
                    s3 += xs[at + 3] * factor
                    s4 += xs[at + 4] * factor
                    s5 += xs[at + 5] * factor
                s0 += load_full(total, i, j)
                s1 += load_full(total, i + 1, j)
                s2 += load_full(total, i + 2, j)
                s3 += load_full(total, i + 3, j)
                s4 += load_full(total, i + 4, j)
                s5 += load_full(total, i + 5, j)
                store_full(total, i, j, s0)
                store_full(total, i + 1, j, s1)
                store_full(total, i + 2, j, s2)
                store_full(total, i + 3, j, s3)
                store_full(total, i + 4, j, s4)
                store_full(total, i + 5, j, s5)


def add_shallow_product(total: Array, x: Array, y: Array) -> Array:
    height, width = len(total) // ROWS * ROWS, total.shape[1] // WIDTH * WIDTH
    strips = np.empty((height // ROWS, len(x) * ROWS), np.float32)
    _add_product(total, x, y, strips, padded((_PANEL // WIDTH, len(x) * WIDTH))[0], width)
    if height < len(total):
        total[height:] += x[:, height:].T @ y
    if width < total.shape[1]:
        total[:height, width:] += x[:, :height].T @ y[:, width:]
    return total
