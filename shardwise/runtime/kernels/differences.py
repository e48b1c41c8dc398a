"""Differences along an axis."""

from typing import NamedTuple

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array
from shardwise.layout import resized
from shardwise.runtime.kernels.tuning import tunable


class Stencil(NamedTuple):
    """Differences of order `n`, where `axis` holds zeros, a piece of a halo, a block, a piece and zeros."""

    n: int
    axis: int
    zeros: tuple[int, int]
    before: int = 0
    after: int = 0
    """How long the two pieces are. They lie end to end in the halo."""


@tunable
def difference(own: Array, halo: Array, out: Array, stencil: Stencil) -> Array:
    """Only the edges of `own` are copied."""
    n, axis, zeros, before, after = stencil

    def cut(block: Array, start: int | None, stop: int | None) -> Array:
        return block[(*[slice(None)] * axis, slice(start, stop))]

    def padding(count: int) -> Array:
        return np.zeros_like(own, shape=resized(own.shape, axis, count))

    def subtract(x: Array, into: Array) -> None:
        minus = np.not_equal if x.dtype == bool else np.subtract
        for _ in range(n - 1):
            x = minus(cut(x, 1, None), cut(x, None, -1))
        minus(cut(x, 1, None), cut(x, None, -1), out=into)

    head, tail = (
        [padding(zeros[0]), cut(halo, 0, before)],
        [cut(halo, before, before + after), padding(zeros[1])],
    )
    start, length = zeros[0] + before, own.shape[axis]
    if length <= n:
        subtract(np.concatenate([*head, own, *tail], axis), out)
        return out
    stop = start + length - n
    subtract(own, cut(out, start, stop))
    if start:
        subtract(np.concatenate([*head, cut(own, 0, n)], axis), cut(out, 0, start))
    if stop < out.shape[axis]:
        subtract(np.concatenate([cut(own, -n, None), *tail], axis), cut(out, stop, None))
    return out


@tunable
def add_difference(
    y: Array, x: Array, sign: float, *, axis: int, zeros: tuple[int, int], out: Array = None
) -> Array:
    """y plus or minus the differences of x whose order is the count of `zeros`, so that the shape stays."""
    term = buffers.empty_like(x)
    if x.size:
        difference(x, x, term, Stencil(sum(zeros), axis, zeros))
    return (np.add if sign > 0 else np.subtract)(y, term, out=term if out is None else out)
