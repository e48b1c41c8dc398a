"""Taking elements out, putting them in, and writing them by flat index, mask or diagonal."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError, IndexingError, ShapeError
from shardwise.layout import normalize_axis, resized
from shardwise.ops.composing import NoRule, ask_numpy, at, composes, indices_along, read, refuse, tensors
from shardwise.ops.elementwise.in_place import refuse_selection, write
from shardwise.ops.elementwise.ufuncs import astype, require_cast
from shardwise.ops.shape.axes import with_ndim
from shardwise.runtime.tensor import DistTensor


def _along(x: Any, axis: Any) -> tuple[Any, int]:
    return (x.ravel(), 0) if axis is None else (x, normalize_axis(axis, x.ndim))


def _values_for(x: Any, values: Any, casting: str = "unsafe") -> Any:
    """Numbers and lists are read as the target's dtype. Arrays are cast to it."""
    tensor = tensors(x, values)[1]
    if not isinstance(values, DistTensor | np.ndarray):
        return tensors(x, ask_numpy(np.asarray, values, x.dtype))[1]
    require_cast(tensor.dtype, x.dtype, casting, "the values to write")
    return astype(tensor, x.dtype)


@composes(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    x, axis = _along(tensors(arr, 0 if isinstance(obj, slice) else obj)[0], axis)
    length = x.shape[axis]
    if type(obj) is int or isinstance(obj, np.integer):
        if not -length <= obj < length:
            raise IndexingError(f"index {obj} is out of bounds for axis {axis} with size {length}")
        obj = slice(obj % length, obj % length + 1)
    if isinstance(obj, slice) and (gone := range(length)[obj]).step == 1:
        kept = slice(gone.start), slice(gone.start + len(gone), None)
        return np.concatenate([x[at(axis, part)] for part in kept], axis)
    if not isinstance(obj, slice):
        obj = tensors(x, obj)[1]
        if obj.dtype == bool and obj.shape != (length,):
            raise ShapeError(f"delete: a mask of shape {obj.shape} does not fit an axis of length {length}")
        obj = obj if obj.size else slice(0)
    keep = indices_along(x, axis) >= 0
    keep[obj] = False
    return x[at(axis, keep)]


@composes(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    x, axis = _along(tensors(arr, 0 if isinstance(obj, slice) else obj, values)[0], axis)
    length, values = x.shape[axis], _values_for(x, values)
    places = np.arange(*obj.indices(length)) if isinstance(obj, slice) else np.array(read(obj, "insert"))
    if places.dtype.kind not in "iu" or places.ndim > 1:
        raise NoRule
    if ((places < -length) | (places > length)).any():
        raise IndexingError(f"insert: index {obj} is out of bounds for axis {axis} with size {length}")
    places = np.where(places < 0, places.astype(np.intp) + length, places.astype(np.intp))
    if places.size == 1:
        # For one bare index, the values' first axis counts the new elements.
        values, place = with_ndim(values, x.ndim), places.item()
        values = values if places.ndim else np.moveaxis(values, 0, axis)
        values = np.broadcast_to(values, resized(x.shape, axis, values.shape[axis]))
        return np.concatenate([x[at(axis, slice(place))], values, x[at(axis, slice(place, None))]], axis)
    places[np.argsort(places, kind="stable")] += np.arange(len(places))
    result: Any = np.zeros_like(x, shape=resized(x.shape, axis, length + len(places)))
    is_old = indices_along(result, axis) >= 0
    is_old[places] = False
    result[at(axis, is_old)] = x
    result[at(axis, places)] = values
    return result


@composes(np.compress)
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    keep, x = tensors(condition, a)
    if keep.ndim != 1:
        raise ShapeError(f"compress takes a condition along one axis, but its shape is {keep.shape}")
    (x, axis), keep = _along(np.atleast_1d(x), axis), astype(keep.detach(), bool)
    length = x.shape[axis]
    if len(keep) > length:
        refuse(keep[length:], IndexingError, f"compress: the condition selects past the axis's end, {length}")
    return x[at(axis, np.pad(keep[:length], (0, max(length - len(keep), 0))))]


@composes(np.extract)
def extract(condition: Any, arr: Any) -> Any:
    keep, x = tensors(condition, arr)
    if x.ndim and keep.shape == x.shape:
        return x[astype(keep.detach(), bool)]
    return compress(keep.ravel(), x)


def _target(x: Any, name: str) -> Any:
    if not isinstance(x, DistTensor):
        raise NoRule
    refuse_selection(x, name)
    return x


def _mask_for(x: Any, mask: Any, name: str) -> Any:
    mask = tensors(x, mask)[1]
    if mask.size != x.size:
        raise ShapeError(f"{name}: the mask has {mask.size} elements, but the array has {x.size}")
    return astype(mask.detach(), bool).reshape(x.shape)


def _cycled(values: Any, shape: Any) -> Any:
    """Repeated to fill `shape`. One value is left to broadcast."""
    return values.reshape(()) if values.size == 1 else np.resize(values, shape)


@composes(np.putmask)
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    x, layout = _target(a, "putmask"), getattr(a, "dist_attr", None)
    mask, values = _mask_for(x, mask, "putmask"), _values_for(x, values, "safe")
    if values.size:
        values = values if values.shape == x.shape else _cycled(values, x.shape)
        write(x, np.where(mask, values, x), "putmask", layout=layout)


@composes(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    x = _target(arr, "place")
    mask, values = _mask_for(x, mask, "place"), _values_for(x, vals, "safe")
    count = 1 if values.size == 1 else int(read(mask.sum(), "place"))
    if count and not values.size:
        raise ArgumentError("place has no values to put where the mask is true")
    x[mask] = _cycled(values, count)


@composes(np.put)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    x = _target(a, "put")
    flat, values = tensors(x, ind)[1].ravel(), _values_for(x, v)
    if mode not in ("raise", "wrap", "clip") or flat.dtype.kind not in "biu" or not (x.ndim and x.size):
        raise NoRule
    if values.size:
        flat = astype(flat, np.intp)
        if mode == "raise":
            refuse((flat < -x.size) | (flat >= x.size), IndexingError, f"put: an index is beyond {x.size}")
        flat = flat.clip(0, x.size - 1) if mode == "clip" else flat % x.size
        steps = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
        x[tuple(flat // step % n for step, n in zip(steps, x.shape, strict=True))] = _cycled(
            values, flat.size
        )


@composes(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    x = _target(a, "fill_diagonal")
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise ShapeError(f"fill_diagonal takes a matrix, or axes of one length, but the shape is {x.shape}")
    values, width = _values_for(x, val), x.shape[1]
    rows = np.arange(len(x) if wrap else min(x.shape))
    rows = rows[rows % (width + 1) < width]
    if values.size:
        x[(rows, *[rows % (width + 1)] * (x.ndim - 1))] = _cycled(values, len(rows))
