"""Looking values up in a sorted vector: `searchsorted` and `isin`."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module, to_device
from shardwise.comm.routing import COUNT_BYTES, lengths_of, spans_of
from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.kernels.reference.order import comparable
from shardwise.layout import Shape, TensorSpec
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.indexing.owners import key_dtype
from shardwise.ops.indexing.unique import unique
from shardwise.ops.released import once_fell_back
from shardwise.ops.shape.axes import tensors_of
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import declare
from shardwise.runtime.registry import implements
from shardwise.runtime.routing import Routing, share
from shardwise.runtime.tensor import DistTensor

# Besides NumPy's two sides there is "equal", which asks whether the value is there.


def _dtype(*_: Any, side: str) -> np.dtype:
    return np.dtype(bool if side == "equal" else np.intp)


def _searched(a: Array, v: Array, side: str) -> Array:
    xp = array_module(a)
    a, flat = comparable(a), comparable(v).reshape(-1)
    if not a.size or not flat.size:
        return xp.zeros(v.shape, _dtype(side=side))
    if side != "equal":
        return xp.searchsorted(a, flat, side).reshape(v.shape)
    return (a[xp.minimum(xp.searchsorted(a, flat), len(a) - 1)] == flat).reshape(v.shape)


def _signature(a: Shape, v: Shape, *, side: str) -> Signature:
    """Over a split vector, the ranks' answers add up."""
    axes = tuple(range(len(v)))
    return Signature((("sorted",), axes), (axes,), (v,), relocates=False)


@declare("searchsorted", _signature, dtype=_dtype)
def _search(a: Array, v: Array, *, side: str) -> Array:
    return _searched(a, v, side)


def _routing(a: TensorSpec, v: TensorSpec, *, layout: Any, side: str) -> Routing:
    each = share(v) / a.attr.part_count(0)
    answer = 1 if side == "equal" else key_dtype(a.size + 1).itemsize
    expected = [a.dtype.itemsize, each * v.dtype.itemsize + COUNT_BYTES, each * answer]
    return Routing([a.attr.reduced(), v.attr.reduced()], [v.attr.reduced()], a.attr.dims_mapping[0], expected)


@declare("routed_searchsorted", _signature, routing=_routing, dtype=_dtype)
def _routed_search(a: Array, v: Array, *, side: str, site: Site) -> Array:
    """Each different value goes to the last rank whose part starts before it."""
    xp, router, whole = array_module(a), site.router, site.inputs[0]
    has_any = [min(len(whole.box(peer)[0]), 1) for peer in router.group]
    (firsts,), _ = router.gather([a[:1]], has_any)
    values, places = xp.unique(comparable(v).reshape(-1), return_inverse=True, equal_nan=v.dtype.kind != "c")
    starts = to_device(_searched(values, firsts, "right" if side == "left" else "left"), "cpu")
    counts = np.zeros(router.size, np.int64)
    counts[np.flatnonzero(has_any)] = np.diff(np.maximum.accumulate([0, *starts[1:], len(values)]))
    spans = spans_of(counts.tolist())
    (asked,), arrived = router.send([values.astype(v.dtype, copy=False)], spans)
    found = _searched(a, asked, side)
    if side != "equal":
        found = (found + site.input_boxes[0][0].start).astype(key_dtype(whole.size + 1))
    (found,), _ = router.send([found], spans_of(arrived), lengths_of(spans))
    return found[places].astype(site.outputs[0].dtype).reshape(v.shape)


def _is_routed(a: DistTensor, v: DistTensor) -> bool:
    """Whether the two are split over the same ranks, and gathering `a` would cost more than sending `v`."""
    shared = set(a.dist_attr.sharded_dims) & set(v.dist_attr.sharded_dims)
    return a.mesh.count(shared) > 1 and a.size > share(v._spec)


def _search_in(a: DistTensor, v: DistTensor, side: str) -> DistTensor:
    dtype = np.result_type(a.dtype, v.dtype)
    a, v = astype(a.detach(), dtype), astype(v.detach(), dtype)
    if _is_routed(a, v):
        return _routed_search(a, v, side=side)
    return _search(a, v, layout=v.dist_attr.reduced(), side=side)


@implements(np.searchsorted)
@once_fell_back
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> DistTensor:
    a, v, *by = tensors_of([a, v] if sorter is None else [a, v, sorter])
    if side not in ("left", "right"):
        raise ArgumentError(f"searchsorted: side is 'left' or 'right', not {side!r}")
    if a.ndim != 1 or (by and by[0].shape != a.shape):
        raise ShapeError(
            f"searchsorted searches a vector, with any sorter as long, but the shape is {a.shape}"
        )
    if by and by[0].dtype.kind not in "iu":
        raise DTypeError(f"searchsorted: the sorter must hold integers, not {by[0].dtype}")
    return _search_in(a[by[0]] if by else a, v, side)


def _isin_signature(element: Shape, tests: Shape) -> Signature:
    axes = tuple(range(len(element)))
    return Signature((axes, (None,) * len(tests)), (axes,), (element,), relocates=False)


@declare("isin", _isin_signature, dtype=lambda *_: np.dtype(bool))
def _isin(element: Array, tests: Array) -> Array:
    xp = array_module(element)
    if not element.size or not tests.size:
        return xp.zeros(element.shape, bool)
    return xp.isin(comparable(element), comparable(tests))


@implements(np.isin)
@once_fell_back
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> DistTensor:
    if any(
        not isinstance(x, DistTensor) and np.asarray(x).dtype.kind in "OSUMm"
        for x in (element, test_elements)
    ):
        return NotImplemented
    if kind not in (None, "sort", "table"):
        raise ArgumentError(f"isin: kind is None, 'sort' or 'table', not {kind!r}")
    element, tests = (x.detach() for x in tensors_of([element, test_elements]))
    if not tests.dist_attr.sharded_dims or tests.size <= share(element._spec):
        found = _isin(element, tests)
    elif {element.dtype.kind, tests.dtype.kind} == {"i", "u"} and np.result_type(element, tests).kind == "f":
        # As floats, large integers would be equal too often.
        tests = unique(tests)
        found = _search_in(astype(tests[tests >= 0], np.uint64), astype(element, np.uint64), "equal") & (
            element >= 0
        )
    else:
        found = _search_in(unique(tests), element, "equal")
    return ~found if invert else found
