"""np.diff. Along a sharded axis a rank fetches a halo, and never copies its own block."""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array
from shardwise.comm.plan import Transfer
from shardwise.comm.tiling import Region
from shardwise.errors import ArgumentError, ShapeError
from shardwise.layout import Shape, TensorSpec, normalize_axis, overlap, parts, resized
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.deferred import defer, is_deferrable, is_unrecorded
from shardwise.runtime.dispatch import SCALAR_TYPES, Function, as_tensor, define_op
from shardwise.runtime.kernels.differences import add_difference, difference
from shardwise.runtime.op import like_first
from shardwise.runtime.ops.joining import all_but, concatenate
from shardwise.runtime.ops.moves import moved
from shardwise.runtime.ops.shapes import broadcast_to
from shardwise.runtime.ops.windows import fetching
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor

Zeros = tuple[int, int]
"""How many zeros stand before and after the axis."""


def _signature(x: Shape, *_: Shape, n: int, axis: int, zeros: Zeros) -> Signature:
    axes, shape = tuple(range(len(x))), resized(x, axis, max(0, x[axis] + sum(zeros) - n))
    return Signature((axes, axes), (axes,), (shape,), linear=((0, 1),))


def _needed(result: range, n: int, zeros: Zeros) -> range:
    """The indices that a part of the result is computed from. Those outside the axis are the zeros."""
    return range(result.start - zeros[0], result.stop - zeros[0] + n) if result else range(0)


def _exchange(inputs: Any, outputs: Any, *, n: int, axis: int, zeros: Zeros) -> dict[int, Transfer]:
    """The two inputs are one tensor: what a rank holds of it, and its halo."""
    x, length = inputs[0], inputs[0].shape[axis]
    cuts = [parts(size, x.attr.part_count(a)) for a, size in enumerate(x.shape)]
    needs = [_needed(part, n, zeros) for part in parts(outputs[0].shape[axis], len(cuts[axis]))]
    wanted = [overlap(need, range(length)) for need in needs]
    if all(want == overlap(want, own) for want, own in zip(wanted, cuts[axis], strict=True)):
        return {}
    return {1: replace(fetching(x, [*cuts[:axis], wanted, *cuts[axis + 1 :]]), halo=axis)}


def _gradient(g: DistTensor, *_: Any, n: int, axis: int, zeros: Zeros) -> tuple[Any, None]:
    spread = _diff(g, g, n=n, axis=axis, zeros=(n - zeros[0], n - zeros[1]))
    return -spread if n % 2 else spread, None


@define_op("diff", _signature, exchange=_exchange, dtype=like_first, gradient=_gradient)
def _diff(held: Array, halo: Array, *, n: int, axis: int, zeros: Zeros, site: Site) -> Array:
    result = buffers.empty_like(held, site.shape)
    if not result.size:
        return result
    own, before, after, zeros = _sources(site, n, axis, zeros)
    return difference(held[own], halo[before], halo[after], result, n=n, axis=axis, zeros=zeros)


@lru_cache(maxsize=256)
def _sources(site: Site, n: int, axis: int, zeros: Zeros) -> tuple[Region, Region, Region, Zeros]:
    """What this rank computes from: a region of its block, two of its halo, and so many of the zeros."""
    needed, held = _needed(site.box[axis], n, zeros), site.input_boxes[0][axis]
    edges = needed.start, 0, held.start, held.stop, site.inputs[0].shape[axis], needed.stop
    leading, before, own, after, trailing = (len(overlap(needed, range(*pair))) for pair in pairwise(edges))
    first, lead = max(needed.start - held.start, 0), [slice(None)] * axis
    cuts = slice(first, first + own), slice(before), slice(before, before + after)
    return (*lead, cuts[0]), (*lead, cuts[1]), (*lead, cuts[2]), (leading, trailing)


def _sum_signature(y: Shape, x: Shape, _: Shape, *, axis: int, zeros: Zeros) -> Signature:
    axes = all_but(axis, len(x))
    return Signature((axes, axes, ()), (axes,), (y,))


def _signed(x: DistTensor, sign: Any, *, axis: int, zeros: Zeros) -> DistTensor:
    result = _diff(x, x, n=sum(zeros), axis=axis, zeros=zeros)
    return result if sign > 0 else -result


def _sum_gradient(g: DistTensor, *operands: Any, axis: int, zeros: Zeros) -> tuple[Any, ...]:
    return g, lambda: _gradient(g, n=sum(zeros), axis=axis, zeros=zeros)[0] * operands[3], None


_add_diff = Function(
    "add_diff",
    _sum_signature,
    add_difference,
    gradient=_sum_gradient,
    saves=(),
    dtype=like_first,
    takes_out=True,
)


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> DistTensor:
    if not isinstance(a, DistTensor):
        a = as_tensor(a, prepend if isinstance(prepend, DistTensor) else append)
    if (n := operator.index(n)) < 0:
        raise ArgumentError(f"diff: the order n cannot be negative, but is {n}")
    if n == 0:
        return a.copy()
    spec = a._spec
    if not spec.shape:
        raise ShapeError("diff needs a tensor with at least one axis")
    axis = normalize_axis(axis, len(spec.shape))
    are_numbers = type(prepend) in SCALAR_TYPES and type(append) in SCALAR_TYPES
    if not are_numbers or not (plan := _between_zeros(spec, n, axis, prepend, append)):
        flat = resized(spec.shape, axis, 1)
        given = [as_tensor(part, a) for part in (prepend, a, append) if part is not None]
        return diff(concatenate([x if x.ndim else broadcast_to(x, flat) for x in given], axis), n, axis)
    n, zeros, is_term = plan
    if is_term and is_unrecorded(a):
        # As in a Laplacian, which sums the differences along all axes.
        return defer(_signed, _add_diff, a, 1.0, {"axis": axis, "zeros": zeros})
    if spec.gathered is not None:
        # A halo comes from the layout that the op sees. Left to the op, each input would be gathered.
        a = moved(a, spec.gathered, "diff")
    return _diff(a, a, n=n, axis=axis, zeros=zeros)


@lru_cache(maxsize=256, typed=True)
def _between_zeros(spec: TensorSpec, n: int, axis: int, *ends: Any) -> tuple[int, Zeros, bool] | None:
    """The order, the zeros, and whether a sum can compute the result in its own pass.

    None unless each end is absent, or a 0 that leaves the dtype as it is.
    """
    if any(end is not None and (end != 0 or not np.can_cast(type(end), spec.dtype)) for end in ends):
        return None
    leading, trailing = (int(end is not None) for end in ends)
    is_term = leading + trailing == n and not spec.attr.dims_mapping[axis] and is_deferrable(spec)
    return min(n, spec.shape[axis] + leading + trailing) or 1, (leading, trailing), is_term
