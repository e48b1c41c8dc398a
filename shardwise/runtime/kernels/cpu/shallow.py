"""total += x.T @ y for few rows. It walks `total` once, in order, and fetches it ahead of the arithmetic."""

from __future__ import annotations

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array
from shardwise.runtime.kernels.cpu.jit import compiled
from shardwise.runtime.kernels.cpu.lanes import WIDTH, load, load_full, prefetch, singles, store, store_full
from shardwise.runtime.kernels.cpu.tiles import ROWS

# So many columns of y are packed at a time, which keeps them in the second-level cache.
_PANEL = 32 * WIDTH


@compiled
def _add_product(total: Array, x: Array, y: Array, strips: Array, panel: Array) -> None:
    """A row of `strips` gets ROWS columns of x, and a row of `panel` WIDTH columns of y."""
    depth, (height, width) = len(x), total.shape
    for k in range(depth):
        for i in range(0, height, ROWS):
            # What is written beyond the ROWS elements, the next k overwrites.
            store_full(strips, i // ROWS, k * ROWS, load(x[k], i, 0))
    for first in range(0, width, _PANEL):
        columns = min(_PANEL, width - first)
        for k in range(depth):
            for j in range(0, columns, WIDTH):
                store_full(panel, j // WIDTH, k * WIDTH, load(y[k], first + j, 0))
        for i in range(0, height, ROWS):
            xs = strips[i // ROWS]
            for j in range(0, columns, WIDTH):
                for row in range(ROWS):
                    prefetch(total[i + ROWS + row], first + j)
                s0 = s1 = s2 = s3 = s4 = s5 = singles(0)
                for k in range(depth):
                    factor, at = load_full(panel, j // WIDTH, k * WIDTH), k * ROWS
                    s0 += xs[at] * factor
                    s1 += xs[at + 1] * factor
                    s2 += xs[at + 2] * factor
                    s3 += xs[at + 3] * factor
                    s4 += xs[at + 4] * factor
                    s5 += xs[at + 5] * factor
                sums, at = (s0, s1, s2, s3, s4, s5), first + j
                if i + ROWS <= height and at + WIDTH <= width:
                    for row in range(ROWS):
                        store_full(total, i + row, at, load_full(total, i + row, at) + sums[row])
                else:
                    for row in range(min(ROWS, height - i)):
                        store(total[i + row], at, load(total[i + row], at, 0) + sums[row])


def add_shallow_product(total: Array, x: Array, y: Array) -> Array:
    strips = buffers.empty((-(-len(total) // ROWS), len(x) * ROWS + WIDTH), np.float32)
    # Long enough rows put it in the pool, whose memory is aligned.
    length = max((len(x) + 1) * WIDTH, buffers.POOLED_BYTES // 4 * WIDTH // _PANEL + WIDTH)
    panel = buffers.empty((_PANEL // WIDTH, length), np.float32)
    _add_product(total, x, y, strips, panel)
    return total
