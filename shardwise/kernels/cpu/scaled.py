"""y + x * factor in one pass."""

from __future__ import annotations

from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np

from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import compiled
from shardwise.kernels.cpu.operands import flat
from shardwise.kernels.cpu.simd import WIDTH, load_full, read_ahead, store_full, sum_of


@partial(compiled, fuses=False)
def _add_while_finite(out: Array, y: Array, x: Array, factor: float) -> int:
    """Works through both halves at once, since memory serves two streams faster than one.

    Returns how many elements of each half it wrote, or -1 if that was all of `out`.
    """
    half = len(out) // (2 * WIDTH) * WIDTH
    for at in range(0, half, WIDTH):
        for place in (at, half + at):
            read_ahead(x, place)
            read_ahead(y, place)
        first = load_full(y, 0, at) + load_full(x, 0, at) * factor
        second = load_full(y, 0, half + at) + load_full(x, 0, half + at) * factor
        if sum_of(first + second) * 0 != 0:
            return at
        store_full(out, 0, at, first)
        store_full(out, 0, half + at, second)
    return half if 2 * half < len(out) else -1


def add_scaled(y: Array, x: Array, factor: Any, *, out: Array = None) -> Any:
    # NumPy keeps its error state in a context variable, and is slow to report it.
    if out is None or (copy_context() and np.geterr()["under"] != "ignore"):
        return NotImplemented
    totals, xs = out.ravel(), flat(x)
    ys = totals if y is out else flat(y)
    if (done := _add_while_finite(totals, ys, xs, float(factor))) >= 0:
        # NumPy takes the rest, and so warns or raises for an overflow as `np.errstate` tells it to.
        half = len(totals) // (2 * WIDTH) * WIDTH
        for rest in (slice(done, half), slice(half + done, None)):
            np.add(ys[rest], xs[rest] * factor, out=totals[rest])
    return out
