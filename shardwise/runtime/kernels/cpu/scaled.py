"""y + x * factor in one pass."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from shardwise.comm.devices import Array
from shardwise.runtime.kernels.cpu.jit import compiled
from shardwise.runtime.kernels.cpu.lanes import WIDTH, load, read_ahead, store, sum_of


@partial(compiled, fuses=False)
def _add_while_finite(out: Array, y: Array, x: Array, factor: float, half: int) -> int:
    """Returns how many elements of each half it wrote. Memory serves two streams faster than one."""
    for at in range(0, half, WIDTH):
        for place in (at, half + at):
            read_ahead(x, place)
            read_ahead(y, place)
        first = load(y, at, 0) + load(x, at, 0) * factor
        second = load(y, half + at, 0) + load(x, half + at, 0) * factor
        if sum_of(first * 0 + second * 0) != 0:
            return at
        store(out, at, first)
        store(out, half + at, second)
    return half


def add_scaled(y: Array, x: Array, factor: Any, *, out: Array = None) -> Any:
    if out is None or not (x.flags.c_contiguous and y.flags.c_contiguous) or np.geterr()["under"] != "ignore":
        return NotImplemented
    totals, ys, xs = out.ravel(), y.ravel(), x.ravel()
    half = len(totals) // (2 * WIDTH) * WIDTH
    done = _add_while_finite(totals, ys, xs, y.dtype.type(factor), half)
    # NumPy takes the rest, and so warns or raises for an overflow as `np.errstate` tells it to.
    for start, stop in ((done, half), (half + done, len(totals))):
        if start < stop:
            np.add(ys[start:stop], xs[start:stop] * factor, out=totals[start:stop])
    return out
