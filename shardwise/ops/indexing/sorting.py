"""Sorting and partitioning along an axis.

The shards of that axis move to another one if it can take them. Else the ranks sort their parts, find the
values at which the sorted axis passes from one rank to the next, and send each element once.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.comm.routing import COUNT_BYTES, spans_of
from shardwise.errors import ArgumentError, raise_as_own
from shardwise.kernels.reference import order
from shardwise.layout import Shape, TensorSpec, normalize_axis
from shardwise.ops.creation import zeros_for
from shardwise.ops.indexing.gather import with_positions
from shardwise.ops.indexing.owners import key_dtype
from shardwise.ops.indexing.scatter import scatter
from shardwise.ops.indexing.selection import Selection, expected_exchanges
from shardwise.ops.released import as_released, once_fell_back
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import Function, declare
from shardwise.runtime.mode import mode
from shardwise.runtime.op import like_first
from shardwise.runtime.registry import implements
from shardwise.runtime.routing import Routing, share
from shardwise.runtime.tensor import DistTensor


def _signature(x: Shape, *, axis: int, **_: Any) -> Signature:
    return Signature.along([x], [axis])


def _index_dtype(*_: Any, **__: Any) -> np.dtype:
    return np.dtype(np.intp)


def _sort_gradient(g: DistTensor, _: Any, x: DistTensor, axis: int, **__: Any) -> tuple[Any]:
    places = _argsort(_argsort(x, axis=axis, kind="stable"), axis=axis, kind=None)
    return (np.take_along_axis(g, places, axis),)


@declare("sort", _signature, dtype=like_first, gradient=_sort_gradient, saves=(0,))
def _sort(x: Array, *, axis: int, kind: str | None) -> Array:
    return order.sort(x, axis, kind).astype(x.dtype, copy=False)


@declare("argsort", _signature, dtype=_index_dtype)
def _argsort(x: Array, *, axis: int, kind: str | None) -> Array:
    return order.argsort(x, axis, kind)


def as_slices(block: Array, axes: tuple[int, ...]) -> Array:
    """A matrix with a row for each position of the other axes."""
    others = [axis for axis in range(block.ndim) if axis not in axes]
    lengths = (math.prod(block.shape[axis] for axis in some) for some in (others, axes))
    return block.transpose(*others, *axes).reshape(*lengths)


def from_slices(slices: Array, shape: Shape, axis: int) -> Array:
    return array_module(slices).moveaxis(
        slices.reshape(*shape[:axis], *shape[axis + 1 :], shape[axis]), -1, axis
    )


def _routing(x: TensorSpec, *, layout: Any, axis: int, kind: Any, indices: bool = False) -> Routing:
    attr, ranks, longest = x.attr.reduced(), x.attr.part_count(axis), share(x, axes=[axis])
    slices = share(x, axes=[other for other in range(x.ndim) if other != axis])
    each = longest / ranks * (x.dtype.itemsize + indices * key_dtype(longest).itemsize) + COUNT_BYTES
    expected = expected_exchanges(longest, slices * (ranks - 1), ranks, x.dtype.itemsize) + [each] * slices
    return Routing([attr], [attr], attr.dims_mapping[axis], expected)


def _held(site: Site, axis: int) -> list[range]:
    return [site.inputs[0].box(peer)[axis] for peer in site.router.group]


def _sent(site: Site, axis: int, slices: Array, *beside: Array) -> list[tuple[list[Array], list[int]]]:
    """For each sorted slice, the runs that make up this rank's part of it, and their lengths."""
    held, dtype = _held(site, axis), site.inputs[0].dtype
    wanted = np.tile([part.start for part in held[1:]], (len(slices), 1))
    cuts = Selection(site.router, slices, list(map(len, held)), wanted).cuts
    counts = np.diff(cuts, prepend=0, append=slices.shape[1]).tolist()
    return [
        site.router.send([values.astype(dtype, copy=False), *others], spans_of(row))
        for row, values, *others in zip(counts, slices, *beside, strict=True)
    ]


def _routed_gradient(g: DistTensor, _: Any, x: DistTensor, axis: int, kind: Any) -> tuple[Any]:
    places = with_positions(_routed_argsort(x, axis=axis, kind=None), axis)
    return (scatter(zeros_for(x, g.dtype), places, tuple(range(x.ndim)), g, np.add),)


def _stacked(rows: list[Array], model: Array, axis: int, site: Site) -> Array:
    if not rows:
        return buffers.empty_like(model, site.shape, site.outputs[0].dtype)
    slices = rows[0] if len(rows) == 1 else array_module(model).stack(rows)
    return from_slices(slices.astype(site.outputs[0].dtype, copy=False), site.shape, axis)


@declare("routed_sort", _signature, routing=_routing, dtype=like_first, gradient=_routed_gradient, saves=(0,))
def _routed_sort(x: Array, *, axis: int, kind: str | None, site: Site) -> Array:
    arrived = _sent(site, axis, order.sort(as_slices(x, (axis,)), kind=kind))
    rows = [order.merge(order.comparable(runs), lengths, kind) for (runs,), lengths in arrived]
    return _stacked(rows, x, axis, site)


@declare(
    "routed_argsort",
    _signature,
    routing=lambda x, **options: _routing(x, **options, indices=True),
    dtype=_index_dtype,
)
def _routed_argsort(x: Array, *, axis: int, kind: str | None, site: Site) -> Array:
    held, rows = _held(site, axis), []
    slices = as_slices(x, (axis,))
    positions = order.argsort(slices).astype(key_dtype(max(map(len, held))))
    arrived = _sent(site, axis, order.comparable(order.at(slices, positions)), positions)
    for (runs, places), lengths in arrived:
        places = places.astype(np.intp)
        for span, part in zip(spans_of(lengths), held, strict=True):
            places[span] += part.start
        rows.append(places[order.argsort(runs)])
    return _stacked(rows, x, axis, site)


def _is_split(a: DistTensor, axis: int) -> bool:
    return (a._spec.gathered or a.dist_attr).part_count(axis) > 1


def _along(op: Function, routed: Function, a: DistTensor, axis: Any, kind: Any, stable: Any) -> DistTensor:
    try:
        np.sort([], kind=kind, stable=stable)
    except ValueError as error:
        raise ArgumentError(f"{op.name}: {error}") from None
    a, axis = _with_axis(a, axis)
    # Where NumPy promises no order of ties, it must still not depend on the layout.
    attrs = {"axis": axis, "kind": "stable" if stable or (op is _argsort and _is_split(a, axis)) else kind}
    if not _is_split(a, axis) or not a.size:
        return op(a, **attrs)
    moved_to = op.look_up([a], None, attrs).output
    if not moved_to.attr.sharded_dims:
        return as_released(op.name, a, lambda: routed(a, **attrs))
    return (routed if share(moved_to) >= 2 * share(a._spec) else op)(a, **attrs)


def _with_axis(a: DistTensor, axis: Any) -> tuple[DistTensor, int]:
    return (a.ravel(), 0) if axis is None else (a, normalize_axis(axis, a.ndim))


@implements(np.sort)
def sort(a: DistTensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> DistTensor:
    return _along(_sort, _routed_sort, a, axis, kind, stable)


@implements(np.argsort)
def argsort(a: DistTensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> DistTensor:
    return _along(_argsort, _routed_argsort, a if a.ndim else a.ravel(), axis, kind, stable)


@declare("partition", _signature, dtype=lambda x, *, indices, **_: np.dtype(np.intp) if indices else x.dtype)
def _partition(x: Array, *, axis: int, kth: tuple[int, ...], indices: bool) -> Array:
    if not isinstance(x, np.ndarray):
        # CuPy's partition is a sort for all but the smallest `kth`.
        return order.argsort(x, axis) if indices else order.sort(x, axis)
    found = (np.argpartition if indices else np.partition)(order.comparable(x), np.array(kth, np.intp), axis)
    return found if indices else found.astype(x.dtype, copy=False)


def _partitioned(name: str, a: Any, kth: Any, axis: Any, kind: str, indices: bool) -> DistTensor:
    """Along a split axis, every element may have to move, so a sort costs no more."""
    if not isinstance(a, DistTensor):
        return NotImplemented
    a, axis = _with_axis(a if a.ndim or not indices else a.ravel(), axis)
    kth = np.asarray(kth)
    try:
        np.partition(np.empty(0), kth, kind=kind)  # type: ignore[call-overload]
    except (TypeError, ValueError) as error:
        raise_as_own(error, name)
    if a.size and ((kth < -a.shape[axis]) | (kth >= a.shape[axis])).any():
        raise ArgumentError(f"{name}: kth {kth} is out of bounds for an axis of length {a.shape[axis]}")
    if _is_split(a, axis):
        return (argsort if indices else sort)(a, axis)
    attrs: dict[str, Any] = {"axis": axis, "kth": tuple(kth.reshape(-1).tolist())}
    if a.requires_grad and mode.records_grad and not indices:
        return np.take_along_axis(a, _partition(a, indices=True, **attrs), axis)  # type: ignore[return-value]
    return _partition(a, indices=indices, **attrs)


@implements(np.partition)
@once_fell_back
def partition(a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect") -> DistTensor:
    return _partitioned("partition", a, kth, axis, kind, False)


@implements(np.argpartition)
@once_fell_back
def argpartition(a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect") -> DistTensor:
    return _partitioned("argpartition", a, kth, axis, kind, True)
