"""Second differences in one pass, rounded exactly as two passes would round them."""

from __future__ import annotations

import math
from typing import Any

from shardwise.comm.devices import Array
from shardwise.runtime.kernels.cpu.jit import compiled, inlined
from shardwise.runtime.kernels.cpu.lanes import WIDTH, load_full, read_ahead, store_full
from shardwise.runtime.kernels.cpu.operands import matrix


@inlined
def _element(before: Array, own: Array, after: Array, at: int) -> Any:
    """Of the three end to end, counted from the start of `own`; zero beyond them."""
    if at < 0:
        return before[at] if -at <= len(before) else own.dtype.type(0)
    if at < len(own):
        return own[at]
    return after[at - len(own)] if at - len(own) < len(after) else own.dtype.type(0)


@compiled
def _second(
    outs: Array, owns: Array, befores: Array, afters: Array, stride: int, start: int, ys: Array, sign: float
) -> None:
    """Each of `owns` begins at `start` of the joined row. With `ys`, the result is added to those."""
    inside = max(owns.shape[1] - 2 * stride, 0) // WIDTH * WIDTH
    stop = start + inside
    for row in range(len(outs)):
        out, own, before, after = outs[row], owns[row], befores[row], afters[row]
        for at in range(0, inside, WIDTH):
            read_ahead(own, at + 2 * stride)
            read_ahead(out, at + start)
            centre = load_full(owns, row, at + stride)
            values = (load_full(owns, row, at + 2 * stride) - centre) - (centre - load_full(owns, row, at))
            if ys is not None:
                values = load_full(ys, row, start + at) + sign * values
            store_full(outs, row, start + at, values)
        for first, last in ((0, min(start, len(out))), (stop, len(out))):
            for at in range(first, last):
                low = _element(before, own, after, at - start)
                middle = _element(before, own, after, at - start + stride)
                high = _element(before, own, after, at - start + 2 * stride)
                value = (high - middle) - (middle - low)
                if ys is not None:
                    value = ys[row, at] + own.dtype.type(sign) * value
                out[at] = value


def difference(
    own: Array, before: Array, after: Array, out: Array, *, n: int, axis: int, zeros: tuple[int, int]
) -> Any:
    if n != 2 or own.dtype.char not in "fd":
        return NotImplemented
    stride = math.prod(own.shape[axis + 1 :])
    blocks = [matrix(block, axis) for block in (out, own, before, after)]
    _second(*blocks, stride, (zeros[0] + before.shape[axis]) * stride, None, 1.0)
    return out


def add_difference(
    y: Array, x: Array, sign: float, *, axis: int, zeros: tuple[int, int], out: Array = None
) -> Any:
    if sum(zeros) != 2 or x.dtype.char not in "fd" or out is None or out is x:
        return NotImplemented
    xs, stride = matrix(x, axis), math.prod(x.shape[axis + 1 :])
    _second(matrix(out, axis), xs, xs[:, :0], xs[:, :0], stride, zeros[0] * stride, matrix(y, axis), sign)
    return out
