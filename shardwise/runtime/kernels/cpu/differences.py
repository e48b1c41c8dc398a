"""Second differences in one pass, rounded exactly as two passes would round them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.comm.devices import Array
from shardwise.runtime.kernels.cpu.jit import compiled, inlined
from shardwise.runtime.kernels.cpu.lanes import WIDTH, load, read_ahead, store


@inlined
def _element(before: Array, own: Array, after: Array, at: int) -> Any:
    """Of the three end to end, counted from the start of `own`; zero beyond them."""
    if at < 0:
        return before[at] if -at <= len(before) else own.dtype.type(0)
    if at < len(own):
        return own[at]
    return after[at - len(own)] if at - len(own) < len(after) else own.dtype.type(0)


@compiled
def _second(outs: Array, owns: Array, befores: Array, afters: Array, stride: int, leading_zeros: int) -> None:
    start = leading_zeros + befores.shape[1]
    stop = start + max(owns.shape[1] - 2 * stride, 0)
    for row in range(len(outs)):
        out, own, before, after = outs[row], owns[row], befores[row], afters[row]
        inside, middles, highs = out[start:stop], own[stride:], own[2 * stride :]
        for at in range(0, len(inside), WIDTH):
            read_ahead(highs, at)
            read_ahead(inside, at)
            centre = load(middles, at, 0)
            store(inside, at, (load(highs, at, 0) - centre) - (centre - load(own, at, 0)))
        for first, last in ((0, min(start, len(out))), (stop, len(out))):
            for at in range(first, last):
                low = _element(before, own, after, at - start)
                middle = _element(before, own, after, at - start + stride)
                high = _element(before, own, after, at - start + 2 * stride)
                out[at] = (high - middle) - (middle - low)


def difference(
    own: Array, before: Array, after: Array, out: Array, *, n: int, axis: int, zeros: tuple[int, int]
) -> Any:
    if n != 2 or own.dtype.char not in "fd":
        return NotImplemented
    rows, stride = math.prod(own.shape[:axis]), math.prod(own.shape[axis + 1 :])
    matrices = [block.reshape(rows, block.size // rows) for block in (out, own, before, after)]
    _second(*map(np.ascontiguousarray, matrices), stride, zeros[0] * stride)
    return out
