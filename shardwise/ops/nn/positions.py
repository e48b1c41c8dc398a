"""Ops along a sequence of (batch, heads, sequence, head size): rotary positions, and filling a cache."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.errors import ShapeError
from shardwise.kernels.reference.rows import check_ids
from shardwise.layout import Shape
from shardwise.rules import Signature
from shardwise.runtime.dispatch import declare
from shardwise.runtime.op import like_first


def _rotate_signature(x: Shape, cos: Shape, sin: Shape, **_: Any) -> Signature:
    if not x or not cos or x[-1] != 2 * cos[-1]:
        raise ShapeError(f"heads of shape {x} need an angle for each pair of elements, not shape {cos}")
    return Signature.parse("...se,sp,sp->...se", (x, cos, sin), whole="ep", linear=((0,),))


def _rotate_gradient(g: Any, _: Any, __: Any, cos: Any, sin: Any, back: bool) -> tuple[Any, None, None]:
    return rotate(g, cos, sin, back=not back), None, None


@declare("rotate", _rotate_signature, dtype=like_first, gradient=_rotate_gradient, saves=(1, 2))
def rotate(x: Array, cos: Array, sin: Array, *, back: bool) -> Array:
    """Turn each pair of elements (i, i + half) by an angle, which gets no gradient."""
    half, sin = cos.shape[-1], -sin if back else sin
    first, second, result = x[..., :half], x[..., half:], buffers.empty_like(x)
    result[..., :half] = first * cos - second * sin
    result[..., half:] = second * cos + first * sin
    return result


@declare("store_at", "bhce,bhse,s->bhce", whole="cs", dtype=like_first, overwrites=(0,), raises=True)
def store_at(cache: Array, new: Array, positions: Array) -> Array:
    """cache[:, :, positions] = new. Unlike an index, the positions are no part of the plan."""
    check_ids(positions, length=cache.shape[2], what="position", among="places of the cache")
    cache[:, :, positions.astype(np.int64, copy=False)] = new
    return cache
