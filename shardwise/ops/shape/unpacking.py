"""Taking a tensor apart along an axis, as in `q, k, v = qkv`, with a gradient that is put together once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.layout import Shape, normalize_axis
from shardwise.ops.creation import zeros_for
from shardwise.ops.shape.axes import moving
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.cost import STRIDED_VIEW
from shardwise.runtime.dispatch import declare
from shardwise.runtime.op import like_first
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.views import mark_view

_FEW_ROWS = 8


def _with_whole_axis(ndim: int, axis: int) -> tuple[int | None, ...]:
    return (*range(axis), None, *range(axis, ndim))


def _unstack_signature(x: Shape, *, axis: int) -> Signature:
    count, rest = x[axis], x[:axis] + x[axis + 1 :]
    return moving([_with_whole_axis(len(rest), axis)], [tuple(range(len(rest)))] * count, [rest] * count)


def _unstack_gradient(g: Any, outs: Any, _: Any, axis: int) -> tuple[DistTensor]:
    filled = [zeros_for(out) if part is None else part for part, out in zip(g, outs, strict=True)]
    return (_stack(*filled, axis=axis),)


@declare(
    "unstack", _unstack_signature, dtype=like_first, gradient=_unstack_gradient, saves=(), cost=STRIDED_VIEW
)
def _unstack(x: Array, *, axis: int) -> list[Array]:
    before = (slice(None),) * axis
    return [x[(*before, index, ...)] for index in range(x.shape[axis])]


def _stack_signature(*shapes: Shape, axis: int) -> Signature:
    rest = shapes[0]
    shape = (*rest[:axis], len(shapes), *rest[axis:])
    return moving([tuple(range(len(rest)))] * len(shapes), [_with_whole_axis(len(rest), axis)], [shape])


@declare("stack", _stack_signature)
def _stack(*blocks: Array, axis: int, site: Site) -> Array:
    result, before = buffers.empty_like(blocks[0], site.shape, site.outputs[0].dtype), (slice(None),) * axis
    for index, block in enumerate(blocks):
        result[(*before, index, ...)] = block
    return result


@implements(np.unstack)
def unstack(x: DistTensor, *, axis: int = 0) -> tuple[DistTensor, ...]:
    spec, axis = x._spec, normalize_axis(axis, x.ndim)
    if spec.shape[axis] < 2 or spec.attr.dims_mapping[axis]:
        return tuple(x[(*[slice(None)] * axis, index)] for index in range(spec.shape[axis]))
    return _unstack(x, axis=axis)


def rows(x: DistTensor) -> Iterator[DistTensor]:
    """A few rows of a whole axis, as in `q, k, v = qkv`, are taken apart by one op."""
    count = len(x)
    parts = unstack(x) if count <= _FEW_ROWS and not x.dist_attr.dims_mapping[0] else ()
    storage = x._block if parts else None
    # The loop may write to x.
    return (
        mark_view(parts[row], x, True) if parts and x._block is storage else x[row] for row in range(count)
    )
