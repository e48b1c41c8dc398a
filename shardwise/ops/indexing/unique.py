"""`np.unique`. Each rank drops its own repeats, and equal values then meet on one rank."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module, to_device
from shardwise.backend.dtypes import is_inexact
from shardwise.comm.routing import Router, lengths_of, spans_of
from shardwise.kernels.reference.gather import apply_at
from shardwise.kernels.reference.order import comparable
from shardwise.layout import DistAttr, Shape, TensorSpec, normalize_axis, overlap, parts
from shardwise.ops.creation import arange
from shardwise.ops.indexing.owners import key_dtype
from shardwise.ops.indexing.selection import Selection
from shardwise.ops.released import once_fell_back
from shardwise.ops.shape.axes import moveaxis
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import declare
from shardwise.runtime.mode import mode, require_values
from shardwise.runtime.moves import reduced
from shardwise.runtime.op import like_first
from shardwise.runtime.registry import implements
from shardwise.runtime.routing import Routing
from shardwise.runtime.tensor import DistTensor

Wanted = tuple[bool, bool, bool]
"""Whether the first indices, the inverse and the counts are asked for."""


def _signature(x: Shape, *, wanted: Wanted, equal_nan: bool) -> Signature:
    axes = ((), ("n",), *(("n",) if on else None for on in wanted))
    return Signature((("n",),), axes, ((), x, *(x if on else None for on in wanted)))


def _routing(x: TensorSpec, *, layout: Any, wanted: Wanted, equal_nan: bool) -> Routing:
    attr = x.attr.reduced()
    outputs = [DistAttr.replicated(x.mesh, 0), attr, *(attr if on else None for on in wanted)]
    return Routing([attr], outputs, attr.dims_mapping[0])


def _distinct(values: Array, wanted: Wanted, equal_nan: bool) -> list[Any]:
    """`np.unique`, with None for what is not wanted."""
    xp = array_module(values)
    if not values.size:
        return [values, *(xp.zeros(0, np.intp) if on else None for on in wanted)]
    found = xp.unique(values, *wanted, equal_nan=equal_nan)
    results = iter(found if any(wanted) else [found])
    return [next(results) if on else None for on in (True, *wanted)]


def _all_lengths(router: Router, length: int) -> list[int]:
    return router.gather([np.array([length])], [1] * router.size)[0][0].tolist()


def _spans_by_value(router: Router, values: Array) -> list[slice]:
    """Even shares of all ranks' sorted values, such that equal ones, and all NaNs, fall in the same."""
    xp, lengths = array_module(values), _all_lengths(router, len(values))
    if not sum(lengths):
        return spans_of(lengths)
    wanted = np.array([[part.start for part in parts(sum(lengths), router.size)[1:]]])
    firsts = Selection(router, values[None], lengths, wanted).neighbours()[0, :, 1]
    numbers = values[: int((values == values).sum())]
    cuts = (
        to_device(xp.searchsorted(numbers, xp.asarray(firsts)), "cpu") if numbers.size else [0] * len(firsts)
    )
    return spans_of(np.diff([0, *cuts, len(values)]).tolist())


@declare(
    "unique",
    _signature,
    routing=_routing,
    ragged=True,
    dtype=lambda x, **_: (np.dtype(np.intp), x.dtype, *[np.dtype(np.intp)] * 3),
)
def _unique(x: Array, *, wanted: Wanted, equal_nan: bool, site: Site) -> tuple[Any, ...]:
    """How many values there are; those, their indices, the inverse and the counts. Three are ragged."""
    xp, router = array_module(x), site.router
    values, index, inverse, counts = _distinct(comparable(x), wanted, equal_nan)
    lengths = [len(values)]
    if router.size > 1:
        spans, narrow = _spans_by_value(router, values), key_dtype(site.inputs[0].size + 1)
        index = None if index is None else index + site.input_boxes[0][0].start
        numbers = [None if some is None else some.astype(narrow) for some in (index, counts)]
        (values, index, counts), arrived = router.send([values.astype(x.dtype, copy=False), *numbers], spans)
        values, first, places, _ = _distinct(
            comparable(values), (wanted[0], wanted[1] or wanted[2], False), equal_nan
        )
        lengths = _all_lengths(router, len(values))
        if index is not None:
            index = index[first].astype(np.intp)
        if counts is not None:
            counts = apply_at(xp.zeros(len(values), np.intp), (places,), counts.astype(np.intp), np.add)
        if inverse is not None:
            places = (places + sum(lengths[: router.index])).astype(narrow)
            (places,), _ = router.send([places], spans_of(arrived), lengths_of(spans))
            inverse = places[inverse].astype(np.intp)
    return xp.asarray(sum(lengths), np.intp), values.astype(x.dtype, copy=False), index, inverse, counts


@declare(
    "rebalance",
    lambda ragged, length: Signature((("n",),), (("n",),), ((length,),)),
    routing=lambda ragged, **_: Routing([ragged.attr], [ragged.attr], ragged.attr.dims_mapping[0]),
    dtype=like_first,
    raises=True,
)
def _balanced(ragged: Array, *, length: int, site: Site) -> Array:
    router = site.router
    held = [range(span.start, span.stop) for span in spans_of(_all_lengths(router, len(ragged)))]
    sent = [len(overlap(held[router.index], part)) for part in parts(length, router.size)]
    return router.send([ragged], spans_of(sent), [len(overlap(part, site.box[0])) for part in held])[0][0]


def _of_vector(x: DistTensor, wanted: Wanted, equal_nan: bool = True) -> list[Any]:
    require_values("unique, whose result's shape depends on the data,")
    count, values, index, inverse, counts = _unique(x.detach(), wanted=wanted, equal_nan=equal_nan)
    length = int(count.numpy(everywhere=True))
    values, index, counts = (
        None if some is None else _balanced(some, length=length) for some in (values, index, counts)
    )
    return [values, index, inverse, counts]


def _row_numbers(rows: DistTensor) -> DistTensor:
    """Integers that are ordered as the rows are, and equal where those are."""
    layout = DistAttr.of(rows.mesh, (rows.dist_attr.sharded_dims,))
    positions = arange(len(rows), rows.mesh, layout, device=rows.device)
    rows = rows.reshard(layout.with_mapping((*layout.dims_mapping, ())))
    columns = [rows[:, column] for column in range(rows.shape[1])]
    if is_inexact(rows.dtype):
        # A row with a NaN equals no other.
        columns.append(np.where((rows != rows).any(axis=1), positions + 1, 0))
    numbers, bound = positions * 0, 1
    for column in columns:
        values, _, inverse, _ = _of_vector(column, (False, True, False))
        if bound * len(values) >= 2**63:
            found, _, numbers, _ = _of_vector(numbers, (False, True, False))
            if (bound := len(found)) == len(rows):
                break
        numbers, bound = numbers * len(values) + inverse, bound * len(values)
    return numbers


@implements(np.unique)
@once_fell_back
def unique(
    ar: DistTensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    asked = (bool(return_index), bool(return_inverse), bool(return_counts))
    axis = None if axis is None else normalize_axis(axis, ar.ndim)
    by_rows = axis is not None and ar.ndim > 1
    # Picked from the input, the values have a gradient.
    is_picked = by_rows or (ar.requires_grad and mode.records_grad)
    if by_rows:
        rows = moveaxis(ar.detach(), axis, 0)
        flat = _row_numbers(rows.reshape(len(rows), math.prod(rows.shape[1:])))
    else:
        ar = flat = ar.ravel() if (shape := ar.shape) != (ar.size,) else ar
    values, index, inverse, counts = _of_vector(flat, (asked[0] or is_picked, *asked[1:]), bool(equal_nan))
    if is_picked:
        values = reduced(np.take(ar, index, axis if by_rows else 0), "unique")
    if inverse is not None and not by_rows:
        inverse = inverse.reshape(shape)
    extras = [some for some, on in zip((index, inverse, counts), asked, strict=True) if on]
    return (values, *extras) if extras else values


def _variant(function: Any, *wanted: bool) -> None:
    """The array API's forms keep NaNs apart, and name their results."""

    def handler(x: DistTensor) -> Any:
        found = unique(x, *wanted, equal_nan=False)
        return type(function(np.zeros(1)))(*found) if any(wanted) else found

    implements(function)(once_fell_back(handler, function.__name__))


_variant(np.unique_values, False, False, False)
_variant(np.unique_inverse, False, True, False)
_variant(np.unique_counts, False, False, True)
_variant(np.unique_all, True, True, True)
