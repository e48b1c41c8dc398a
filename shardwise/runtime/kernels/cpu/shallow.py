"""total += x.T @ y for few rows. It walks `total` once, in order, and fetches it ahead of the arithmetic."""

from __future__ import annotations

import numpy as np

from shardwise.comm.devices import Array
from shardwise.runtime.kernels.cpu.jit import compiled
from shardwise.runtime.kernels.cpu.lanes import WIDTH, load_full, prefetch, store_full
from shardwise.runtime.kernels.cpu.tiles import ROWS, multiply_tile, padded

# So many columns of y are packed at a time, which keeps them in the second-level cache.
_PANEL = 32 * WIDTH


@compiled
def _add_product(total: Array, x: Array, y: Array, strips: Array, panel: Array, width: int) -> None:
    """Whole tiles only. Each of `strips` gets ROWS columns of x, and each of `panel` WIDTH columns of y."""
    for k in range(len(x)):
        for strip in range(len(strips)):
            for row in range(ROWS):
                strips[strip, k, row] = x[k, strip * ROWS + row]
    for first in range(0, width, _PANEL):
        tiles = min(_PANEL, width - first) // WIDTH
        for k in range(len(x)):
            for tile in range(tiles):
                store_full(panel[tile], k, 0, load_full(y, k, first + tile * WIDTH))
        for strip in range(len(strips)):
            xs, i = strips[strip].T, strip * ROWS
            for tile in range(tiles):
                j = first + tile * WIDTH
                for row in range(ROWS):
                    prefetch(total[i + ROWS + row], j)
                multiply_tile(total, i, j, xs, panel[tile], 0, len(x), True)


def add_shallow_product(total: Array, x: Array, y: Array) -> Array:
    height, width = len(total) // ROWS * ROWS, total.shape[1] // WIDTH * WIDTH
    strips = np.empty((height // ROWS, len(x), ROWS), np.float32)
    (panel,) = padded((_PANEL // WIDTH, len(x) * WIDTH))
    _add_product(total, x, y, strips, panel.reshape(len(panel), -1, WIDTH), width)
    if height < len(total):
        total[height:] += x[:, height:].T @ y
    if width < total.shape[1]:
        total[:height, width:] += x[:, :height].T @ y[:, width:]
    return total
