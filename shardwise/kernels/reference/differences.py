"""Differences along an axis."""

from typing import NamedTuple

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.layout import resized

# A smaller block is copied whole sooner than its edges are handled apart.
_COPIED_BELOW_BYTES = 256 * 1024


class Stencil(NamedTuple):
    """Differences of order `n`, where `axis` holds zeros, a piece of a halo, a block, a piece and zeros."""

    n: int
    axis: int
    zeros: tuple[int, int]
    before: int = 0
    after: int = 0
    """How long the two pieces are. They lie end to end in the halo."""


def difference(own: Array, halo: Array, out: Array, stencil: Stencil) -> Array:
    """Of a large block, only the edges are copied."""
    n, axis, (leading, trailing), before, after = stencil
    length, start = own.shape[axis], leading + before
    if length <= n or own.nbytes < _COPIED_BELOW_BYTES:
        return _from_copy(own, halo, out, stencil)
    stop = start + length - n
    _subtract(own, _cut(out, axis, start, stop), n, axis)
    if start:
        head = Stencil(n, axis, (leading, 0), before)
        _from_copy(_cut(own, axis, 0, n), halo, _cut(out, axis, 0, start), head)
    if trailing or after:
        tail, rest = Stencil(n, axis, (0, trailing), after=after), _cut(halo, axis, before, None)
        _from_copy(_cut(own, axis, -n, None), rest, _cut(out, axis, stop, None), tail)
    return out


def _from_copy(own: Array, halo: Array, out: Array, stencil: Stencil) -> Array:
    n, axis, (leading, trailing), before, after = stencil
    joined, at = buffers.empty_like(own, resized(own.shape, axis, out.shape[axis] + n)), 0
    ahead, behind = before and _cut(halo, axis, 0, before), after and _cut(halo, axis, before, before + after)
    for length, piece in (
        (leading, 0),
        (before, ahead),
        (own.shape[axis], own),
        (after, behind),
        (trailing, 0),
    ):
        if length:
            _cut(joined, axis, at, at := at + length)[...] = piece
    return _subtract(joined, out, n, axis)


def _subtract(x: Array, out: Array, n: int, axis: int) -> Array:
    minus = np.not_equal if x.dtype == bool else np.subtract
    for _ in range(n - 1):
        x = minus(_cut(x, axis, 1, None), _cut(x, axis, None, -1))
    return minus(_cut(x, axis, 1, None), _cut(x, axis, None, -1), out=out)


def _cut(block: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return block[(slice(None),) * axis + (slice(start, stop),)]
