"""Second differences in one pass, rounded exactly as two passes would round them."""

from __future__ import annotations

import math
from typing import Any

from shardwise.comm.devices import Array
from shardwise.runtime.kernels.cpu.jit import compiled, inlined
from shardwise.runtime.kernels.cpu.lanes import WIDTH, load_full, read_ahead, store_full, zeros_like
from shardwise.runtime.kernels.cpu.operands import matrix


@inlined
def _element(before: Array, own: Array, after: Array, at: int) -> Any:
    """Of the three end to end, counted from the start of `own`; zero beyond them."""
    if at < 0:
        return before[at] if -at <= len(before) else own.dtype.type(0)
    if at < len(own):
        return own[at]
    return after[at - len(own)] if at - len(own) < len(after) else own.dtype.type(0)


@inlined
def _elements(before: Array, own: Array, after: Array, at: int, zeros: Any) -> Any:
    """WIDTH such elements, which all lie in one of the three, or all beyond them."""
    if at < 0:
        return load_full(before, 0, len(before) + at) if -at <= len(before) else zeros
    if at < len(own):
        return load_full(own, 0, at)
    return load_full(after, 0, at - len(own)) if at - len(own) < len(after) else zeros


@inlined
def _inner(own: Array, at: int, stride: int, ys: Array, row: int, start: int, sign: float) -> Any:
    centre = load_full(own, 0, at + stride)
    values = (load_full(own, 0, at + 2 * stride) - centre) - (centre - load_full(own, 0, at))
    return values if ys is None else load_full(ys, row, start + at) + sign * values


@compiled
def _second(
    outs: Array, owns: Array, befores: Array, afters: Array, stride: int, start: int, ys: Array, sign: float
) -> None:
    """Each of `owns` begins at `start` of the joined row. With `ys`, the result is added to those."""
    inside = owns.shape[1] - 2 * stride
    inside = inside if inside >= WIDTH else 0
    next_to_last, in_vectors = (inside // WIDTH - 1) * WIDTH, stride // WIDTH * WIDTH
    zeros = zeros_like(owns)
    for row in range(len(outs)):
        out, own, before, after = outs[row], owns[row], befores[row], afters[row]
        if inside:
            for at in range(0, next_to_last, WIDTH):
                read_ahead(own, at + 2 * stride)
                read_ahead(out, at + start)
                store_full(out, 0, start + at, _inner(own, at, stride, ys, row, start, sign))
            # The last two vectors overlap, so both are read before `out`, which may be y, changes.
            last = _inner(own, inside - WIDTH, stride, ys, row, start, sign)
            store_full(out, 0, start + next_to_last, _inner(own, next_to_last, stride, ys, row, start, sign))
            store_full(out, 0, start + inside - WIDTH, last)
        # What lies before and after `inside`, one index of the axis at a time.
        edge = 0 if start else inside
        while edge < len(out):
            for at in range(edge, edge + in_vectors, WIDTH):
                lows = _elements(before, own, after, at - start, zeros)
                middles = _elements(before, own, after, at - start + stride, zeros)
                highs = _elements(before, own, after, at - start + 2 * stride, zeros)
                values = (highs - middles) - (middles - lows)
                store_full(out, 0, at, values if ys is None else load_full(ys, row, at) + sign * values)
            for at in range(edge + in_vectors, edge + stride):
                low = _element(before, own, after, at - start)
                middle = _element(before, own, after, at - start + stride)
                high = _element(before, own, after, at - start + 2 * stride)
                value = (high - middle) - (middle - low)
                out[at] = value if ys is None else ys[row, at] + own.dtype.type(sign) * value
            edge += stride + (inside if edge + stride == start else 0)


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
