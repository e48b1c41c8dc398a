"""Telling the ranks that own a tensor's elements which of them are read or written."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise.backend.devices import Array, array_module, to_device
from shardwise.backend.dtypes import working_dtype
from shardwise.comm.routing import COUNT_BYTES, Router, lengths_of, spans_of
from shardwise.kernels.reference.gather import apply_at, indexed_first
from shardwise.kernels.reference.grouping import distinct, picked, run_starts, stable_order, zeros_like
from shardwise.layout import DistAttr, TensorSpec, part
from shardwise.runtime.routing import Dims, Routing, expected_distinct, share, without


def split_dims(attr: DistAttr, axes: Sequence[int]) -> tuple[Dims, tuple[Dims, ...]]:
    """The mesh dims that split `axes`, and those of each other axis."""
    mapping = attr.dims_mapping
    return sum((mapping[axis] for axis in axes), ()), tuple(d for a, d in enumerate(mapping) if a not in axes)


def truncated(keys: Array, bound: int) -> Array:
    """The low bits of keys, which are enough for a rank that owns a run of at most `bound`."""
    return keys.astype(key_dtype(bound))


def key_dtype(bound: int) -> np.dtype:
    return np.min_scalar_type(max(bound - 1, 0))


def offsets_of(arrived: Array, start: int) -> Array:
    """From `truncated` keys to their distances from `start`."""
    return (arrived - arrived.dtype.type(start % 256**arrived.itemsize)).astype(np.int64)


class Owners:
    """Gives each element of the indexed `axes` a key, such that a block's keys are one run."""

    def __init__(self, spec: TensorSpec, axes: tuple[int, ...]) -> None:
        self.mesh, self.axes, self.dims = spec.mesh, axes, split_dims(spec.attr, axes)[0]
        self.count = spec.mesh.count(self.dims)
        self._cuts = [(spec.shape[a], spec.attr.part_count(a), share(spec, axes=[a])) for a in axes]
        self.each = math.prod(width for _, _, width in self._cuts)
        self.bound = spec.shape[axes[0]] if len(axes) == 1 else self.each * self.count

    def keys(self, indices: Sequence[Array]) -> Array:
        """For int64 indices that are in range and not negative."""
        if len(indices) == 1:
            return indices[0]
        owner: Any = 0
        offset: Any = 0
        for index, (length, count, width) in zip(indices, self._cuts, strict=True):
            if count > 1:
                number = index * count // max(length, 1)
                owner, index = owner * count + number, index + -number * length // count
            offset = offset * width + index
        return owner * self.each + offset

    def run(self, rank: int) -> range:
        return part(self.bound, self.count, self.mesh.index(rank, self.dims))

    def spans(self, keys: Array, router: Router) -> list[slice]:
        """Where the keys of each rank lie among sorted ones."""
        xp, runs = array_module(keys), [self.run(peer) for peer in router.group]
        ends = xp.searchsorted(keys, xp.asarray([end for run in runs for end in (run.start, run.stop)]))
        found = to_device(ends, "cpu").tolist()
        return list(map(slice, found[::2], found[1::2]))

    def places(self, offsets: Array) -> tuple[Array, ...]:
        """Indices into a block, from keys that are counted from its first."""
        places = []
        for _, _, width in self._cuts[:0:-1]:
            places.append(offsets % max(width, 1))
            offsets = offsets // max(width, 1)
        return offsets, *places[::-1]


Checked = Callable[[], Sequence[Array]]
"""Gives this rank's indices as `Owners.keys` takes them, or raises IndexingError."""


class Requests(NamedTuple):
    """A rank's different keys, and what all ranks have for it."""

    keys: Array
    places: Array
    """Of each of its indices, among `keys`."""
    spans: list[slice]
    """Of each rank's keys."""
    offsets: Array | None = None
    """The keys that it owns, in the order of the ranks that have them; None if they are still to be sent."""
    counts: list[int] | None = None


def _requests(
    router: Router, owners: Owners, checked: Checked, index: TensorSpec, picks: TensorSpec
) -> Requests:
    """`picks` is split as the picked values are. Where the index is split less, its keys need not be sent."""
    if index.attr.dims_mapping == picks.attr.dims_mapping[: index.ndim]:
        with router.checking():
            keys, places = distinct(owners.keys(checked()).reshape(-1), owners.bound)
        return Requests(keys, places, owners.spans(keys, router))
    known, held, mine = owners.keys(checked()), index.box(router.rank), owners.run(router.rank)
    owned = []
    for peer in router.group:
        cuts = zip(picks.box(peer), held, strict=False)
        theirs = known[
            tuple(slice(cut.start - own.start, cut.stop - own.start) for cut, own in cuts)
        ].reshape(-1)
        if peer == router.rank:
            keys, places = distinct(theirs, owners.bound)
        owned.append(
            distinct(theirs[(theirs >= mine.start) & (theirs < mine.stop)] - mine.start, len(mine))[0]
        )
    offsets = array_module(known).concatenate(owned)
    return Requests(keys, places, owners.spans(keys, router), offsets, list(map(len, owned)))


def _sent(
    router: Router, owners: Owners, asked: Requests, *arrays: Array
) -> tuple[Array, list[Array], list[int]]:
    """The offsets that this rank owns, the rows of `arrays` that come with them, and each rank's count."""
    if asked.offsets is None:
        (keys, *arrived), counts = router.send([truncated(asked.keys, owners.each), *arrays], asked.spans)
        return offsets_of(keys, owners.run(router.rank).start), arrived, counts
    assert asked.counts is not None
    if all(array is None for array in arrays):
        return asked.offsets, list(arrays), asked.counts
    return asked.offsets, *router.send(arrays, asked.spans, asked.counts)


def fetched(
    router: Router, owners: Owners, block: Array, checked: Checked, index: TensorSpec, picks: TensorSpec
) -> Array:
    """The values at this rank's indices, a row for each. A repeated index is fetched once."""
    asked = _requests(router, owners, checked, index, picks)
    offsets, _, counts = _sent(router, owners, asked)
    rows = picked(indexed_first(block, owners.axes), owners.places(offsets))
    (rows,), _ = router.send([rows], spans_of(counts), lengths_of(asked.spans))
    return picked(rows, (asked.places,))


def delivered(
    router: Router,
    owners: Owners,
    values: Array | None,
    checked: Checked,
    index: TensorSpec,
    picks: TensorSpec,
    combine: np.ufunc | None,
    turns: Array | None = None,
) -> tuple[Array, Array | None]:
    """The offsets of this rank's that any rank has values for, and those values, a row for each.

    A rank first reduces its values for one index with `combine`, or else keeps the last. They arrive in the
    order of `turns`, or else of the ranks.
    """
    asked = _requests(router, owners, checked, index, picks)
    if values is not None and combine is np.add:
        total = zeros_like(values, (len(asked.keys), *values.shape[1:]), working_dtype(values.dtype))
        values = apply_at(total, (asked.places,), values, np.add).astype(values.dtype, copy=False)
    elif values is not None:
        xp = array_module(values)
        order = stable_order(asked.places, len(asked.keys))[::-1]
        is_last = run_starts(asked.places[order])
        last, earlier = order[xp.flatnonzero(is_last)][::-1], order[xp.flatnonzero(~is_last)]
        total, turns = values[last], None if turns is None else turns[last]
        values = (
            total if combine is None else apply_at(total, (asked.places[earlier],), values[earlier], combine)
        )
    return _in_turn(*_sent(router, owners, asked, values, turns)[:2])


def delivered_one_by_one(
    router: Router, owners: Owners, values: Array | None, checked: Checked, turns: Array | None
) -> tuple[Array, Array | None]:
    """`delivered`, for values that cannot be combined."""
    with router.checking():
        keys = owners.keys(checked()).reshape(-1)
    order = stable_order(keys, owners.bound)
    asked = Requests(keys[order], order, owners.spans(keys[order], router))
    return _in_turn(
        *_sent(router, owners, asked, *(None if a is None else a[order] for a in (values, turns)))[:2]
    )


def _in_turn(offsets: Array, arrived: list[Array]) -> tuple[Array, Array | None]:
    values, turns = arrived
    if turns is None:
        return offsets, values
    order = turns.argsort()
    return offsets[order], None if values is None else values[order]


def finest(mappings: Sequence[Sequence[Dims]], spec: TensorSpec, taken: Sequence[Dims]) -> tuple[Dims, ...]:
    """The first of the mappings that splits the most, once the dims in `taken` are left out."""
    options = [without(mapping, sum(taken, ())) for mapping in mappings]
    return max(options, key=lambda mapping: spec.mesh.count(sum(mapping, ())))


def index_layout(indices: Sequence[TensorSpec], picks: Sequence[Dims], dims: Dims) -> DistAttr:
    """Split like the picks, unless the ranks along `dims` all have each other's indices already."""
    whole = without(picks, dims)
    nests = all(fine[: len(coarse)] == coarse for fine, coarse in zip(picks, whole, strict=True))
    is_known = nests and not any(set(index.attr.sharded_dims) & set(dims) for index in indices)
    return DistAttr.of(indices[0].mesh, whole if is_known else tuple(picks))


def _expected(
    x: TensorSpec, axes: tuple[int, ...], index: TensorSpec, picks: Sequence[Dims], ready: DistAttr
) -> tuple[float, float]:
    """The bytes of keys and of rows between two ranks."""
    owners = Owners(x, axes)
    draws = share(index, DistAttr.of(x.mesh, tuple(picks))) / owners.count
    count = expected_distinct(draws, owners.each)
    keys = (count * key_dtype(owners.each).itemsize + COUNT_BYTES) * (ready.dims_mapping == tuple(picks))
    return keys, count * share(x, axes=[a for a in range(x.ndim) if a not in axes]) * x.dtype.itemsize


def fetch_routing(x: TensorSpec, indices: Sequence[TensorSpec], axes: tuple[int, ...]) -> Routing:
    """`x` stays. The result is split as the indices are or, if all of the owners know those, evenly."""
    home = x.attr.reduced()
    dims, rest = split_dims(home, axes)
    picks = list(finest([index.attr.dims_mapping for index in indices], x, rest))
    if picks and set(dims).isdisjoint(sum(picks, ())):
        lengths = [n // x.mesh.count(split) for n, split in zip(indices[0].shape, picks, strict=True)]
        enough = min(max(lengths), 8 * x.mesh.count(dims))
        picks[next(axis for axis, length in enumerate(lengths) if length >= enough)] += dims
    ready = index_layout(indices, picks, dims)
    expected = _expected(x, axes, indices[0], picks, ready)
    result = DistAttr.of(x.mesh, (*picks, *rest))
    return Routing([home, *[ready] * len(indices)], [result], dims, expected[not expected[0] :])


def delivery_routing(
    x: TensorSpec,
    values: TensorSpec | None,
    indices: Sequence[TensorSpec],
    axes: tuple[int, ...],
    to_replicas: bool,
    sends_keys: bool = False,
) -> Routing:
    """For (values, *indices). Unless values go `to_replicas` of their owner, they leave a partial."""
    home, ndim = x.attr.reduced(), indices[0].ndim
    owning, rest = split_dims(home, axes)
    given = [spec.attr.dims_mapping[:ndim] for spec in (values, *indices) if spec]
    picks = finest(given, x, rest)
    dims = tuple(dim for dim in sum(picks, ()) if to_replicas or dim in owning)
    ready = DistAttr.of(x.mesh, picks) if sends_keys else index_layout(indices, picks, dims)
    keys, rows = _expected(x, axes, indices[0], picks, ready)
    inputs = [DistAttr.of(x.mesh, (*picks, *rest)) if values else None, *[ready] * len(indices)]
    result = home.with_partial(set(sum(picks, ())) - set(dims))
    return Routing(inputs, [result], dims, [keys + rows * bool(values)])
