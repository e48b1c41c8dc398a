"""Selecting by a boolean mask. Each rank selects from its own rows, and the results are rebalanced."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.comm.plan import Transfer
from shardwise.errors import ShapeError
from shardwise.layout import DistAttr, Shape, TensorSpec, parts
from shardwise.ops.creation import zeros_for
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.shape.axes import broadcast_to, check_broadcast, ravel, reshape
from shardwise.ops.shape.slicing import fetching
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import declare
from shardwise.runtime.mode import require_values
from shardwise.runtime.moves import moved
from shardwise.runtime.op import like_first
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor

Counts = tuple[int, ...]
"""How many elements the mask selects in each part of its first axis."""


def _masked(ndim: int, mask_ndim: int) -> tuple[Any, ...]:
    """Of the masked axes only the first may be split: then the parts' selections follow one another."""
    return (0, *[None] * (mask_ndim - 1), *range(mask_ndim, ndim))


def _selected(ndim: int, mask_ndim: int) -> tuple[int, ...]:
    return (0, *range(mask_ndim, ndim))


def _ragged(counts: Counts) -> tuple[range, ...]:
    return tuple(itertools.starmap(range, itertools.pairwise(itertools.accumulate(counts, initial=0))))


def _in_rows(x: DistTensor, mask_ndim: int) -> DistTensor:
    """With every mesh dim that splits a masked axis moved to the first."""
    mapping = x.dist_attr.dims_mapping
    rows = (sum(mapping[:mask_ndim], ()), *[()] * (mask_ndim - 1), *mapping[mask_ndim:])
    return moved(x, DistAttr(x.mesh, rows), "mask")


@declare(
    "mask_counts",
    lambda mask, count: Signature((_masked(len(mask), len(mask)),), ((0,),), ((count,),)),
    dtype=lambda *_, **__: np.dtype(np.int64),
)
def _count(mask: Array, *, count: int) -> Array:
    return mask.sum(dtype=np.int64).reshape(1)


def _counted(mask: DistTensor, like: DistTensor) -> tuple[DistTensor, Counts]:
    """The mask, split as the masked axes of `like` are, and its counts."""
    require_values("selecting by a mask, whose result's shape depends on the data,")
    mask = moved(mask, DistAttr(like.mesh, like.dist_attr.dims_mapping[: mask.ndim]), "mask")
    return mask, tuple(_count(mask, count=mask.dist_attr.part_count(0)).numpy(everywhere=True).tolist())


def _pack_signature(x: Shape | None, mask: Shape, *, counts: Counts) -> Signature:
    length, own = len(counts) * max(counts), _masked(len(mask), len(mask))
    if x is None:
        return Signature((None, own), ((0, None),), ((length, len(mask)),))
    return Signature(
        (_masked(len(x), len(mask)), own), (_selected(len(x), len(mask)),), ((length, *x[len(mask) :]),)
    )


@declare("mask_pack", _pack_signature, dtype=lambda x, *_, **__: np.dtype(np.intp) if x is None else x.dtype)
def _pack(x: Array | None, mask: Array, *, counts: Counts, site: Site) -> Array:
    """What each rank selects, or without `x` its coordinates, at the front of blocks of one length."""
    if x is None:
        selected = array_module(mask).argwhere(mask)
        selected[:, 0] += site.input_boxes[1][0].start
    else:
        selected = x[mask]
    packed = buffers.empty_like(selected, site.shape)
    packed[: len(selected)], packed[len(selected) :] = selected, 0
    return packed


def _unpack_signature(packed: Shape, x: Shape | None, mask: Shape, *, counts: Counts) -> Signature:
    inner = _pack_signature(x, mask, counts=counts)
    return Signature((*inner.outputs, *inner.inputs), inner.outputs, ((sum(counts), *packed[1:]),))


def _unpack_exchange(inputs: Any, outputs: Any, *, counts: Counts) -> dict[int, Transfer]:
    (result,) = outputs
    if len(set(counts)) == 1:
        return {}
    return {0: Transfer(result, result.attr, held=(_ragged(counts), *[None] * (result.ndim - 1)))}


def _unpack_gradient(g: DistTensor, _: Any, __: Any, x: TensorSpec, mask: DistTensor, counts: Counts) -> Any:
    return None, _fill(zeros_for(x, g.dtype), mask, g, layout=x.attr, counts=counts, donate=(0,)), None


@declare(
    "mask_select",
    _unpack_signature,
    exchange=_unpack_exchange,
    dtype=like_first,
    gradient=_unpack_gradient,
    saves=(2,),
)
def _unpack(packed: Array, x: Array | None, mask: Array, *, counts: Counts) -> Array:
    """Balanced parts of what `_pack` selected. `x` and the mask are here for the gradient."""
    return packed


def _fill_signature(x: Shape, mask: Shape, values: Shape, *, counts: Counts) -> Signature:
    own = _masked(len(x), len(mask))
    return Signature((own, own[: len(mask)], _selected(len(x), len(mask))), (own,), (x,), relocates=False)


def _fill_exchange(inputs: Any, outputs: Any, *, counts: Counts) -> dict[int, Transfer]:
    values = inputs[2]
    rest = [parts(values.shape[axis], values.attr.part_count(axis)) for axis in range(1, values.ndim)]
    return {2: fetching(values, [_ragged(counts), *rest])}


def _fill_gradient(g: DistTensor, _: Any, __: Any, mask: DistTensor, ___: Any, counts: Counts) -> Any:
    return lambda: np.where(_over(mask, g), 0, g), None, lambda: select(g, mask)


@declare(
    "mask_fill", _fill_signature, exchange=_fill_exchange, dtype=like_first, gradient=_fill_gradient,
    saves=(1,), overwrites=(0,),
)  # fmt: skip
def _fill(x: Array, mask: Array, values: Array, *, counts: Counts) -> Array:
    x[mask] = values
    return x


def _over(mask: DistTensor, x: DistTensor) -> DistTensor:
    return reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim))


def select(x: DistTensor, mask: DistTensor) -> DistTensor:
    """x[mask], for a mask over the leading axes."""
    x = _in_rows(x, mask.ndim)
    mask, counts = _counted(mask, x)
    return _unpack(_pack(x.detach(), mask, counts=counts), x, mask, counts=counts)


def filled(x: DistTensor, mask: DistTensor, values: DistTensor) -> DistTensor:
    """The value of `x` after x[mask] = values, for a mask over the leading axes."""
    row = x.shape[mask.ndim :]
    if values.ndim <= len(row) or values.shape[: values.ndim - len(row)] == (1,):
        check_broadcast(values.shape, (1, *row))
        return np.where(_over(mask, x), values, x)  # type: ignore[return-value]
    x = _in_rows(x, mask.ndim)
    mask, counts = _counted(mask, x)
    return _fill(x, mask, broadcast_to(values, (sum(counts), *row)), layout=x.dist_attr, counts=counts)


@implements(np.argwhere)
def argwhere(a: DistTensor) -> DistTensor:
    if not a.ndim:
        return argwhere(ravel(a))[:, :0].copy()
    mask = _in_rows(astype(a.detach(), bool), a.ndim)
    mask, counts = _counted(mask, mask)
    return _unpack(_pack(None, mask, counts=counts), None, mask, counts=counts)


@implements(np.nonzero)
def nonzero(a: DistTensor) -> tuple[DistTensor, ...]:
    if not a.ndim:
        raise ShapeError("nonzero needs at least one axis; use np.atleast_1d(x).nonzero()")
    coordinates = argwhere(a)
    return tuple(coordinates[:, axis].copy() for axis in range(a.ndim))


implements(np.flatnonzero)(lambda a: nonzero(ravel(a))[0])
