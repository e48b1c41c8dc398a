"""Second differences in one pass, rounded exactly as two passes would round them."""

from __future__ import annotations

import math
from typing import Any

from shardwise.comm.devices import Array
from shardwise.runtime.kernels.cpu.jit import compiled, inlined
from shardwise.runtime.kernels.cpu.lanes import WIDTH, load_full, read_ahead, store_full, zeros_like
from shardwise.runtime.kernels.cpu.operands import flat

_BAND = 4
_BANDED_FROM = 8 * WIDTH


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
def _inner(own: Array, at: int, stride: int, ys: Array, y_start: int, sign: float) -> Any:
    centre = load_full(own, 0, at + stride)
    values = (load_full(own, 0, at + 2 * stride) - centre) - (centre - load_full(own, 0, at))
    return values if ys is None else load_full(ys, 0, y_start + at) + sign * values


@inlined
def _in_bands(out: Array, own: Array, stride: int, start: int, inside: int) -> int:
    """Several indices of the axis at a time, which halves the loads. Returns how many elements it wrote."""
    done = inside // (_BAND * stride) * (_BAND * stride)
    for band in range(0, done, _BAND * stride):
        for column in range(0, stride, WIDTH):
            at = band + min(column, stride - WIDTH)
            middles = load_full(own, 0, at + stride)
            slopes = middles - load_full(own, 0, at)
            for _ in range(_BAND):
                read_ahead(own, at + 2 * stride)
                read_ahead(out, start + at)
                highs = load_full(own, 0, at + 2 * stride)
                store_full(out, 0, start + at, (highs - middles) - slopes)
                middles, slopes, at = highs, highs - middles, at + stride
    return done


@compiled
def _second(
    outs: Array,
    owns: Array,
    befores: Array,
    afters: Array,
    length: int,
    stride: int,
    leading: int,
    ys: Array,
    sign: float,
) -> None:
    """The arrays are flat. The axis has `length` in `owns`, and `leading` indices lie before those.

    With `ys`, the result is added to them.
    """
    rows, start = len(owns) // (length * stride), leading * stride
    out_rows, own_rows = outs.reshape(rows, -1), owns.reshape(rows, -1)
    before_rows, after_rows = befores.reshape(rows, -1), afters.reshape(rows, -1)
    inside = (length - 2) * stride
    inside = inside if inside >= WIDTH else 0
    next_to_last, in_vectors = (inside // WIDTH - 1) * WIDTH, stride // WIDTH * WIDTH
    zeros = zeros_like(owns)
    for row in range(rows):
        out, own, before, after = out_rows[row], own_rows[row], before_rows[row], after_rows[row]
        y_at = row * len(out)
        if inside:
            done = _in_bands(out, own, stride, start, inside) if ys is None and stride >= _BANDED_FROM else 0
            for at in range(done, next_to_last, WIDTH):
                read_ahead(own, at + 2 * stride)
                read_ahead(out, at + start)
                store_full(out, 0, start + at, _inner(own, at, stride, ys, y_at + start, sign))
            # The last two vectors overlap, so both are read before `out`, which may be y, changes.
            last = _inner(own, inside - WIDTH, stride, ys, y_at + start, sign)
            store_full(
                out, 0, start + next_to_last, _inner(own, next_to_last, stride, ys, y_at + start, sign)
            )
            store_full(out, 0, start + inside - WIDTH, last)
        # What lies before and after `inside`, one index of the axis at a time.
        edge = 0 if start else inside
        while edge < len(out):
            for at in range(edge, edge + in_vectors, WIDTH):
                lows = _elements(before, own, after, at - start, zeros)
                middles = _elements(before, own, after, at - start + stride, zeros)
                highs = _elements(before, own, after, at - start + 2 * stride, zeros)
                values = (highs - middles) - (middles - lows)
                store_full(out, 0, at, values if ys is None else load_full(ys, 0, y_at + at) + sign * values)
            for at in range(edge + in_vectors, edge + stride):
                low = _element(before, own, after, at - start)
                middle = _element(before, own, after, at - start + stride)
                high = _element(before, own, after, at - start + 2 * stride)
                value = (high - middle) - (middle - low)
                out[at] = value if ys is None else ys[y_at + at] + own.dtype.type(sign) * value
            edge += stride + (inside if edge + stride == start else 0)


def difference(
    own: Array, before: Array, after: Array, out: Array, *, n: int, axis: int, zeros: tuple[int, int]
) -> Any:
    if n != 2 or own.dtype.char not in "fd":
        return NotImplemented
    shape, leading = own.shape, zeros[0] + before.shape[axis]
    blocks = out.ravel(), flat(own), before.ravel(), after.ravel()
    _second(*blocks, shape[axis], math.prod(shape[axis + 1 :]), leading, None, 1.0)
    return out


def add_difference(
    y: Array, x: Array, sign: float, *, axis: int, zeros: tuple[int, int], out: Array = None
) -> Any:
    if sum(zeros) != 2 or x.dtype.char not in "fd" or out is None or out is x:
        return NotImplemented
    shape, outs = x.shape, out.ravel()
    nothing, stride = outs[:0], math.prod(shape[axis + 1 :])
    _second(outs, flat(x), nothing, nothing, shape[axis], stride, zeros[0], flat(y), sign)
    return out
