"""np.diff. Along a sharded axis a rank fetches a halo, and never copies its own block."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.comm.plan import Transfer
from shardwise.comm.tiling import Region
from shardwise.errors import ArgumentError, ShapeError
from shardwise.kernels.reference.differences import Stencil, difference
from shardwise.layout import Shape, TensorSpec, normalize_axis, overlap, parts, resized
from shardwise.ops.shape.axes import broadcast_to
from shardwise.ops.shape.joining import concatenate
from shardwise.ops.shape.slicing import fetching
from shardwise.rules import Signature
from shardwise.runtime.cache import memoized
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import bind, declare
from shardwise.runtime.moves import moved
from shardwise.runtime.op import like_first
from shardwise.runtime.operands import SCALAR_TYPES, as_tensor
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


@declare("diff", _signature, exchange=_exchange, dtype=like_first, gradient=_gradient)
def _diff(held: Array, halo: Array, *, n: int, axis: int, zeros: Zeros, site: Site) -> Array:
    new_block, own, stencil = site.once(_sources, n, axis, zeros)
    return difference(held[own], halo, new_block(), stencil) if stencil else new_block()


def _sources(
    site: Site, n: int, axis: int, zeros: Zeros
) -> tuple[Callable[[], Array], Region, Stencil | None]:
    """This rank's memory for the result, the region of its block that it reads, and what lies around that."""
    needed, held, x = _needed(site.box[axis], n, zeros), site.input_boxes[0][axis], site.inputs[0]
    edges = needed.start, 0, held.start, held.stop, x.shape[axis], needed.stop
    leading, before, own, after, trailing = (len(overlap(needed, range(*pair))) for pair in pairwise(edges))
    first = max(needed.start - held.start, 0)
    region = (*[slice(None)] * axis, slice(first, first + own))
    stencil = Stencil(n, axis, (leading, trailing), before, after) if all(site.shape) else None
    return buffers.allocator(site.shape, x.dtype, x.device), region, stencil


@implements(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> DistTensor:
    if not isinstance(a, DistTensor):
        a = as_tensor(a, prepend if isinstance(prepend, DistTensor) else append)
    if type(n) is not int or type(axis) is not int:
        n, axis = operator.index(n), normalize_axis(axis, a.ndim)
    are_numbers = type(prepend) in SCALAR_TYPES and type(append) in SCALAR_TYPES
    if are_numbers and (attrs := _between_zeros(a._spec, n, axis, prepend, append)):
        # A halo comes from the layout that the op sees. Left to the op, each input would be gathered.
        a = moved(a, a._spec.gathered or a._spec.attr, "diff")
        return bind(_diff, (a, a), attrs)
    if n < 0:
        raise ArgumentError(f"diff: the order n cannot be negative, but is {n}")
    if n == 0:
        return a.copy()
    if not a.shape:
        raise ShapeError("diff needs a tensor with at least one axis")
    flat = resized(a.shape, normalize_axis(axis, a.ndim), 1)
    given = [as_tensor(part, a) for part in (prepend, a, append) if part is not None]
    return diff(concatenate([x if x.ndim else broadcast_to(x, flat) for x in given], axis), n, axis)


@memoized
def _between_zeros(spec: TensorSpec, n: int, axis: int, *ends: Any) -> dict[str, Any] | None:
    """The op's options; None unless each end is absent, or a 0 that leaves the dtype as it is."""
    if n < 1 or not spec.shape:
        return None
    if any(end is not None and (end != 0 or not np.can_cast(type(end), spec.dtype)) for end in ends):
        return None
    axis, zeros = normalize_axis(axis, spec.ndim), tuple(int(end is not None) for end in ends)
    return {"n": min(n, spec.shape[axis] + sum(zeros)) or 1, "axis": axis, "zeros": zeros}
