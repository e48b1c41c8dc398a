"""Differences along an axis."""

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array
from shardwise.layout import resized
from shardwise.runtime.kernels.tuning import tunable


@tunable
def difference(
    own: Array, before: Array, after: Array, out: Array, *, n: int, axis: int, zeros: tuple[int, int]
) -> Array:
    """np.diff into `out`, of `before`, `own` and `after` end to end, between so many `zeros` on each side.

    Only the edges of `own` are copied.
    """

    def cut(block: Array, start: int | None, stop: int | None) -> Array:
        return block[(*[slice(None)] * axis, slice(start, stop))]

    def padding(count: int) -> Array:
        return np.zeros_like(own, shape=resized(own.shape, axis, count))

    def subtract(x: Array, into: Array) -> None:
        minus = np.not_equal if x.dtype == bool else np.subtract
        for _ in range(n - 1):
            x = minus(cut(x, 1, None), cut(x, None, -1))
        minus(cut(x, 1, None), cut(x, None, -1), out=into)

    head, tail = [padding(zeros[0]), before], [after, padding(zeros[1])]
    start, length = zeros[0] + before.shape[axis], own.shape[axis]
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
    term, nothing = buffers.empty_like(x), x[(*[slice(None)] * axis, slice(0))]
    if x.size:
        difference(x, nothing, nothing, term, n=sum(zeros), axis=axis, zeros=zeros)
    return (np.add if sign > 0 else np.subtract)(y, term, out=term if out is None else out)
