"""Second differences in one pass, rounded exactly as two passes would round them."""

from __future__ import annotations

from math import prod
from typing import Any

from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import compiled, inlined
from shardwise.kernels.cpu.operands import flat
from shardwise.kernels.cpu.simd import (
    WIDTH,
    load_full,
    predecessors,
    read_ahead,
    store_full,
    successors,
    zeros_like,
)
from shardwise.kernels.reference.differences import Stencil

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
def _onto(ys: Array, at: int, sign: float, values: Any) -> Any:
    return values if ys is None else load_full(ys, 0, at) + sign * values


@inlined
def _inner(own: Array, at: int, stride: int, ys: Array, y_start: int, sign: float) -> Any:
    centre = load_full(own, 0, at + stride)
    values = (load_full(own, 0, at + 2 * stride) - centre) - (centre - load_full(own, 0, at))
    return _onto(ys, y_start + at, sign, values)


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


@inlined
def _along_row(out: Array, own: Array, first: Any, last: Any, ys: Array, y_start: int, sign: float) -> None:
    """Of neighbours in memory, between `first` and `last`. Shuffles spare it loads across cache lines."""
    at, end, earlier = 0, len(own) - WIDTH, (own[0] - first) - zeros_like(own)
    while True:
        read_ahead(own, at)
        read_ahead(out, at)
        slopes = load_full(own, 0, at + 1) - load_full(own, 0, at)
        values = _onto(ys, y_start + at, sign, slopes - predecessors(earlier, slopes))
        if at + WIDTH >= end:
            break
        store_full(out, 0, at, values)
        at, earlier = at + WIDTH, slopes
    # The last two vectors may overlap, so both are read before `out`, which may be y, changes.
    middles = load_full(own, 0, end)
    tail = (successors(middles, last) - middles) - (middles - load_full(own, 0, end - 1))
    store_full(out, 0, end, _onto(ys, y_start + end, sign, tail))
    store_full(out, 0, at, values)


@compiled
def _second(
    outs: Array,
    owns: Array,
    halos: Array,
    length: int,
    stride: int,
    padding: int,
    ahead: int,
    behind: int,
    ys: Array,
    sign: float,
) -> None:
    """The arrays are flat. With `ys`, the result is added to them.

    The axis has `padding` zeros, `ahead` indices of `halos`, `length` of `owns` and `behind` more of `halos`.
    """
    rows, start = len(owns) // (length * stride), (padding + ahead) * stride
    out_rows, own_rows, halo_rows = outs.reshape(rows, -1), owns.reshape(rows, -1), halos.reshape(rows, -1)
    inside = (length - 2) * stride
    inside = inside if inside >= WIDTH else 0
    next_to_last, in_vectors = (inside // WIDTH - 1) * WIDTH, stride // WIDTH * WIDTH
    zeros = zeros_like(owns)
    for row in range(rows):
        out, own, halo = out_rows[row], own_rows[row], halo_rows[row]
        before, after = halo[: ahead * stride], halo[ahead * stride : (ahead + behind) * stride]
        y_at = row * len(out)
        if start == stride == 1 and len(out) == length > WIDTH:
            first, last = _element(before, own, after, -1), _element(before, own, after, length)
            _along_row(out, own, first, last, ys, y_at, sign)
            continue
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
                store_full(out, 0, at, _onto(ys, y_at + at, sign, values))
            for at in range(edge + in_vectors, edge + stride):
                low = _element(before, own, after, at - start)
                middle = _element(before, own, after, at - start + stride)
                high = _element(before, own, after, at - start + 2 * stride)
                value = (high - middle) - (middle - low)
                out[at] = value if ys is None else ys[y_at + at] + own.dtype.type(sign) * value
            edge += stride + (inside if edge + stride == start else 0)


def difference(own: Array, halo: Array, out: Array, stencil: Stencil) -> Any:
    n, axis, zeros, before, after = stencil
    if n != 2 or own.dtype.char not in "fd":
        return NotImplemented
    (length, *later), owns = own.shape[axis:], flat(own)
    halos = halo.ravel() if before or after else owns
    _second(out.ravel(), owns, halos, length, prod(later), zeros[0], before, after, None, 1.0)
    return out


def add_difference(
    y: Array, x: Array, sign: float, *, axis: int, zeros: tuple[int, int], out: Array = None
) -> Any:
    if sum(zeros) != 2 or x.dtype.char not in "fd" or out is None or out is x:
        return NotImplemented
    (length, *later), outs, xs = x.shape[axis:], out.ravel(), flat(x)
    _second(outs, xs, xs, length, prod(later), zeros[0], 0, 0, outs if y is out else flat(y), sign)
    return out
