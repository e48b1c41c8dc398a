"""np.diff. Along a sharded axis a rank fetches a halo, and never copies its own block."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array
from shardwise.comm.plan import Transfer
from shardwise.errors import ArgumentError, ShapeError
from shardwise.layout import Shape, normalize_axis, parts
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import as_tensor, define_op
from shardwise.runtime.kernels.differences import difference
from shardwise.runtime.op import like_first
from shardwise.runtime.ops.joining import concatenate, resized
from shardwise.runtime.ops.shapes import broadcast_to
from shardwise.runtime.ops.windows import fetching
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor

Zeros = tuple[int, int]
"""How many zeros stand before and after the axis."""


def _signature(x: Shape, *_: Shape, n: int, axis: int, zeros: Zeros) -> Signature:
    axes, shape = tuple(range(len(x))), resized(x, axis, max(0, x[axis] + sum(zeros) - n))
    return Signature((axes,) * 3, (axes,), (shape,), linear=((0, 1, 2),))


def _needed(result: range, n: int, zeros: Zeros) -> range:
    """The indices that a part of the result is computed from. Those outside the axis are the zeros."""
    return range(result.start - zeros[0], result.stop - zeros[0] + n) if result else range(0)


def _exchange(inputs: Any, outputs: Any, *, n: int, axis: int, zeros: Zeros) -> dict[int, Transfer]:
    """The three inputs are one tensor: what a rank holds of it, what lies before that, and what after."""
    x, length = inputs[0], inputs[0].shape[axis]
    cuts = [parts(size, x.attr.part_count(a)) for a, size in enumerate(x.shape)]
    needs = [_needed(part, n, zeros) for part in parts(outputs[0].shape[axis], len(cuts[axis]))]
    sides = [[(own.start, own.stop), (0, own.start), (own.stop, length)] for own in cuts[axis]]

    def side(number: int) -> Transfer:
        pairs = zip(needs, (bounds[number] for bounds in sides), strict=True)
        wanted = [range(max(need.start, low), min(need.stop, high)) for need, (low, high) in pairs]
        return fetching(x, [*cuts[:axis], wanted, *cuts[axis + 1 :]])

    return {number: side(number) for number in range(3)}


def _gradient(g: DistTensor, *_: Any, n: int, axis: int, zeros: Zeros) -> tuple[Any, None, None]:
    spread = _diff(g, g, g, n=n, axis=axis, zeros=(n - zeros[0], n - zeros[1]))
    return -spread if n % 2 else spread, None, None


@define_op("diff", _signature, exchange=_exchange, dtype=like_first, gradient=_gradient)
def _diff(own: Array, before: Array, after: Array, *, n: int, axis: int, zeros: Zeros, site: Site) -> Array:
    result, needed = buffers.empty_like(own, site.shape), _needed(site.box[axis], n, zeros)
    if not result.size:
        return result

    def cut(block: Array, start: int | None, stop: int | None) -> Array:
        return block[(*[slice(None)] * axis, slice(start, stop))]

    def padding(count: int) -> Array:
        return np.zeros_like(own, shape=resized(own.shape, axis, max(0, min(count, len(needed)))))

    head = [padding(-needed.start), before]
    tail = [after, padding(needed.stop - site.inputs[0].shape[axis])]
    start, length = sum(block.shape[axis] for block in head), own.shape[axis]
    if length <= n:
        return difference(np.concatenate([*head, own, *tail], axis), result, n=n, axis=axis)
    stop = start + length - n
    difference(own, cut(result, start, stop), n=n, axis=axis)
    if start:
        difference(np.concatenate([*head, cut(own, 0, n)], axis), cut(result, 0, start), n=n, axis=axis)
    if stop < result.shape[axis]:
        difference(np.concatenate([cut(own, -n, None), *tail], axis), cut(result, stop, None), n=n, axis=axis)
    return result


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> DistTensor:
    a = as_tensor(a, next(value for value in (a, prepend, append) if isinstance(value, DistTensor)))
    if (n := operator.index(n)) < 0:
        raise ArgumentError(f"diff: the order n cannot be negative, but is {n}")
    if n == 0:
        return a.copy()
    if not a.ndim:
        raise ShapeError("diff needs a tensor with at least one axis")
    axis = normalize_axis(axis, a.ndim)
    zeros = tuple(int(_is_zero_like(end, a)) for end in (prepend, append))
    if any(end is not None and not zero for end, zero in zip((prepend, append), zeros, strict=True)):
        flat = resized(a.shape, axis, 1)
        given = [as_tensor(part, a) for part in (prepend, a, append) if part is not None]
        a, zeros = concatenate([x if x.ndim else broadcast_to(x, flat) for x in given], axis), (0, 0)
    return _diff(a, a, a, n=min(n, a.shape[axis] + sum(zeros)) or 1, axis=axis, zeros=zeros)


def _is_zero_like(end: Any, a: DistTensor) -> bool:
    """Whether an end is a plain 0 that leaves the dtype as it is."""
    return np.isscalar(end) and end == 0 and np.result_type(a.dtype, np.asarray(end).dtype) == a.dtype
