"""Writing at integer arrays of indices, or applying a ufunc there. Repeated indices act in their order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import is_inexact
from shardwise.errors import UsageError
from shardwise.kernels.reference import gather as kernels
from shardwise.layout import DistAttr, Shape, TensorSpec
from shardwise.ops.creation import arange, zeros_for
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.indexing.gather import as_rows, checker, factors, gather, picked_shape
from shardwise.ops.indexing.owners import (
    Owners,
    delivered,
    delivered_one_by_one,
    delivery_routing,
    finest,
    key_dtype,
    split_dims,
)
from shardwise.ops.shape.axes import broadcast_to, check_broadcast, reshape, with_ndim
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import Function
from shardwise.runtime.mode import mode
from shardwise.runtime.op import like_first
from shardwise.runtime.routing import Routing
from shardwise.runtime.tensor import DistTensor

_EXTREMES = (np.maximum, np.minimum, np.fmax, np.fmin)
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor)
_ASSOCIATIVE = (np.add, np.multiply, *_EXTREMES, np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.logaddexp)

Ufunc = np.ufunc | None
"""None stands for assignment."""


def _combines(ufunc: Ufunc, x: np.dtype, values: np.dtype | None) -> bool:
    """Whether a rank may reduce its values for one place before it sends them."""
    return ufunc is None or (
        values is not None
        and values == x
        and (ufunc in _ASSOCIATIVE or (ufunc in _LOGICAL and x.kind == "b"))
    )


def _signature(
    x: Shape, values: Shape | None, *indices: Shape, axes: tuple[int, ...], ufunc: Ufunc
) -> Signature:
    own, picks, picked, _ = factors(x, indices[0], axes, False)
    unsplit = (None,) * len(picks)
    inputs = (own, None if values is None else unsplit + picked[len(picks) :], *[unsplit] * len(indices))
    linear = ((0, 1),) if ufunc is None else ()
    return Signature(inputs, (own,), (x,), linear=linear, only_moves=True, relocates=False)


def _write_gradient(
    g: DistTensor, _: Any, x: Any, values: Any, *indices: DistTensor, axes: tuple[int, ...], ufunc: Ufunc
) -> list[Any]:
    """For an assignment or a sum."""

    def for_last() -> Any:
        # Of values written to one place, only the last had an effect.
        index = indices[0]
        layout = DistAttr.of(g.mesh, (index.dist_attr.sharded_dims,))
        turns = reshape(arange(index.size, g.mesh, layout, device=g.device), index.shape)
        lengths, mapping = zip(*((x.shape[a], x.attr.dims_mapping[a]) for a in axes), strict=True)
        places = zeros_for(
            TensorSpec(lengths, DistAttr.of(g.mesh, mapping), turns.dtype, g.device), turns.dtype
        )
        leading = tuple(range(len(axes)))
        is_last = gather(scatter(places, indices, leading, turns), indices, leading) == turns
        return np.where(
            reshape(is_last, index.shape + (1,) * (g.ndim - len(axes))), gather(g, indices, axes), 0
        )

    if ufunc is np.add:
        return [g, lambda: gather(g, indices, axes), *[None] * len(indices)]
    zero = zeros_for(TensorSpec((), DistAttr.replicated(g.mesh, 0), g.dtype, g.device), g.dtype)
    return [lambda: scatter(g.detach(), indices, axes, zero), for_last, *[None] * len(indices)]


def _apply_gradient(
    g: DistTensor,
    out: DistTensor,
    x: DistTensor,
    values: Any,
    *indices: DistTensor,
    axes: Any,
    ufunc: np.ufunc,
) -> list[Any]:
    def at(y: Any) -> Any:
        return gather(y, indices, axes)

    def reduced_into(start: Any, terms: Any, by: np.ufunc) -> Any:
        return scatter(astype(start, out.dtype), indices, axes, astype(terms, out.dtype), by)

    if ufunc in _EXTREMES:
        # Ties share the gradient, as they do in `max`.
        stays, wins = x == out, values == at(out)
        g = g / np.maximum(reduced_into(stays, wins, np.add), 1)
        found = g * stays, at(g) * wins
    elif ufunc is np.multiply:
        # The product of the other factors, without dividing by a zero.
        is_zero = values == 0
        factor = np.where(is_zero, 1, values)
        zeros = reduced_into(np.zeros_like(x), is_zero, np.add)
        g = g * reduced_into(np.ones_like(x), factor, np.multiply)
        found = g * (zeros == 0), at(g * x) / factor * (at(zeros) == is_zero)
    elif ufunc is np.divide:
        found = reduced_into(g.detach(), values, np.divide), -at(g * out) / values
    elif ufunc is np.logaddexp:
        found = g * np.exp(x - out), at(g) * np.exp(values - at(out))
    elif ufunc is np.negative:
        found = scatter(g.detach(), indices, axes, None, np.negative), None
    else:
        raise UsageError(f"{ufunc.__name__}.at has no gradient; detach its inputs")
    return [*found, *[None] * len(indices)]


def _local_kernel(
    x: Array, values: Any, *indices: Array, axes: tuple[int, ...], ufunc: Ufunc, site: Site
) -> Array:
    return kernels.Picks(indices, axes, False, site.outputs[0].shape, site.box).write(x, values, ufunc)


def _is_one_row(values: TensorSpec | None, index: TensorSpec) -> bool:
    """Whether the same values go to every index, so that no rank needs another's."""
    return values is not None and values.shape[: index.ndim] != index.shape


def _routing(
    x: TensorSpec, values: TensorSpec | None, *indices: TensorSpec, layout: Any, axes: Any, ufunc: Ufunc
) -> Routing:
    is_shared = _is_one_row(values, indices[0])
    sends_keys = not _combines(ufunc, x.dtype, values.dtype if values else None)
    found = delivery_routing(x, None if is_shared else values, indices, axes, True, sends_keys)
    row = DistAttr.of(x.mesh, (*[()] * indices[0].ndim, *split_dims(x.attr, axes)[1]))
    return found._replace(inputs=[x.attr.reduced(), row if is_shared else found.inputs[0], *found.inputs[1:]])


def _turns(picks: TensorSpec, ndim: int, rank: int, xp: Any) -> Array | None:
    """Each index's place in the order of all; None if the order of the ranks is enough to tell."""
    if not any(picks.attr.dims_mapping[1:ndim]):
        return None
    turns = xp.zeros((), np.int64)
    for length, held in zip(picks.shape[:ndim], picks.box(rank), strict=False):
        turns = turns[..., None] * length + xp.arange(held.start, held.stop)
    return turns.reshape(-1).astype(key_dtype(int(np.prod(picks.shape[:ndim]))))


def _routed_kernel(
    x: Array, values: Any, *indices: Array, axes: tuple[int, ...], ufunc: Ufunc, site: Site
) -> Array:
    whole, given, index = site.inputs[:3]
    owners, checked, is_shared = (
        Owners(whole, axes),
        checker(indices, axes, whole.shape),
        _is_one_row(given, index),
    )
    rows = None if values is None or is_shared else as_rows(values, index.ndim)
    combines = _combines(ufunc, whole.dtype, given and given.dtype)
    is_ordered = rows is not None and (ufunc is None or not combines)
    turns = _turns(given, index.ndim, site.rank, array_module(x)) if is_ordered else None
    if combines:
        picks = index if is_shared else given
        offsets, rows = delivered(site.router, owners, rows, checked, index, picks, ufunc, turns)
    else:
        offsets, rows = delivered_one_by_one(site.router, owners, rows, checked, turns)
    if is_shared:
        rows = array_module(x).broadcast_to(
            as_rows(values, index.ndim), (len(offsets), *values.shape[index.ndim :])
        )
    kernels.apply_at(kernels.indexed_first(x, axes), owners.places(offsets), rows, ufunc)
    return x


def _local_and_routed(name: str, **options: Any) -> tuple[Function, Function]:
    options |= {"dtype": like_first, "overwrites": (0,), "raises": True}
    return (
        Function(name, _signature, _local_kernel, **options),
        Function(f"routed_{name}", _signature, _routed_kernel, routing=_routing, **options),
    )


_WRITES = _local_and_routed("scatter", gradient=_write_gradient, saves=range(2, 66))
_APPLIES = _local_and_routed("ufunc_at", gradient=_apply_gradient)


def _prepared(x: DistTensor, values: DistTensor, ufunc: np.ufunc) -> tuple[DistTensor, np.ufunc]:
    """In the dtype of `x`, and subtracted values as added ones, where that changes no more than rounding."""
    wraps = ufunc in (np.add, np.subtract, np.multiply) and x.dtype.kind in "iu"
    rounds = ufunc in (*_ASSOCIATIVE, np.subtract) and is_inexact(x.dtype)
    if not (
        np.can_cast(values.dtype, x.dtype)
        or (wraps and np.result_type(x.dtype, values.dtype).kind in "iu")
        or (rounds and values.dtype.kind != "c")
    ) or ufunc not in (*_ASSOCIATIVE, np.subtract):
        return values, ufunc
    values = astype(values, x.dtype)
    return (-values, np.add) if ufunc is np.subtract else (values, ufunc)


def scatter(
    x: DistTensor, indices: Sequence[DistTensor], axes: tuple[int, ...], values: Any, ufunc: Ufunc = None
) -> DistTensor:
    """`x`, which the caller gives up, with `values` at the indices, or after `ufunc.at`."""
    picked, ndim = picked_shape(x, indices, axes), indices[0].ndim
    if values is not None:
        check_broadcast(values.shape, picked)
        values = with_ndim(values, len(picked))
        values, ufunc = (values, None) if ufunc is None else _prepared(x, values, ufunc)
    mappings = [tensor.dist_attr.dims_mapping[:ndim] for tensor in (values, *indices) if tensor is not None]
    is_routed = x.mesh.count(sum(finest(mappings, x._spec, split_dims(x.dist_attr, axes)[1]), ())) > 1
    if values is not None:
        is_tracked = values.requires_grad and mode.records_grad
        is_one_row = values.shape[:ndim] == (1,) * ndim and not any(mappings[0])
        stays_one = is_routed and is_one_row and ufunc is None and not is_tracked
        values = broadcast_to(values, (1,) * ndim + picked[ndim:] if stays_one else picked)
    op = (_WRITES if ufunc in (None, np.add) else _APPLIES)[is_routed]
    layout = x.dist_attr if ufunc is None else x.dist_attr.reduced()
    return op(x, values, *indices, layout=layout, axes=axes, ufunc=ufunc, donate=(0,))
