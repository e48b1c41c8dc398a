"""Repeating elements and blocks, and the grids and products that are made that way."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.layout import DistAttr, as_shape, normalize_axis
from shardwise.ops.composing import NoRule, composes, indices_along, lengths_with, read, tensors
from shardwise.ops.creation import full
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.shape.axes import with_ndim


@composes(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, counts = tensors(a, repeats)
    a, axis = (a.ravel(), axis or 0) if axis is None or not a.ndim else (a, axis)
    axis = normalize_axis(axis, a.ndim)
    length = a.shape[axis]
    if counts.dtype.kind not in "biu":
        if hasattr(repeats, "ndim"):
            raise DTypeError(f"repeat: the counts are integers, not {counts.dtype}")
        raise NoRule
    if counts.shape not in ((), (1,), (length,)):
        raise ShapeError(f"repeat: counts of shape {counts.shape} do not fit an axis of length {length}")
    counts = counts if counts is repeats else np.asarray(repeats)
    lowest, total = (int(read(x, "repeat")) for x in (counts.min(initial=0), counts.sum()))
    if lowest < 0:
        raise ArgumentError(f"repeat: a count cannot be negative, but one is {lowest}")
    if counts.size == 1:
        copies = np.broadcast_to(np.expand_dims(a, axis + 1), lengths_with(a.shape, axis, length, total))
        return copies.reshape(lengths_with(a.shape, axis, length * total))
    ends, places = counts.cumsum(dtype=np.intp), indices_along(a, axis, total)
    return np.take(a, np.searchsorted(ends, places, side="right"), axis)


def _tiled(a: Any, count: int, axis: int) -> Any:
    layout, length = a.dist_attr.reduced(), a.shape[axis]
    if 0 < count <= layout.part_count(axis):
        return np.concatenate([a] * count, axis)
    # Every part of the result holds a whole copy, so it is the copies that are split.
    mapping = layout.dims_mapping
    by_copy = DistAttr(a.mesh, [*mapping[: axis + 1], (), *mapping[axis + 1 :]])
    copies = full(lengths_with(a.shape, axis, count, length), np.expand_dims(a, axis), a.mesh, by_copy)
    return copies.reshape(lengths_with(a.shape, axis, count * length))


@composes(np.tile)
def tile(A: Any, reps: Any) -> Any:
    a, counts = tensors(A, reps)[0], as_shape(np.ravel(read(reps, "tile")).tolist())
    a = with_ndim(a, len(counts))
    for axis, count in enumerate(counts, a.ndim - len(counts)):
        a = a if count == 1 else _tiled(a, count, axis)
    return a.copy()


@composes(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    shape, flat = as_shape(new_shape), a.ravel()
    size = math.prod(shape)
    if not a.size:
        return np.zeros_like(a, shape=shape)
    return _tiled(flat, -(-size // a.size), 0)[:size].reshape(shape)


@composes(np.kron)
def kron(a: Any, b: Any) -> Any:
    a, b = tensors(a, b)
    a, b = with_ndim(a, b.ndim), with_ndim(b, a.ndim)
    blocks = np.expand_dims(a, tuple(range(1, 2 * a.ndim, 2))) * np.expand_dims(
        b, (*range(0, 2 * b.ndim, 2),)
    )
    return blocks.reshape(tuple(map(operator.mul, a.shape, b.shape)))


def _on_axis(vector: Any, axis: int, ndim: int) -> Any:
    return vector.reshape(lengths_with((1,) * ndim, axis, vector.size))


@composes(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"meshgrid: indexing is 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [_on_axis(x.ravel(), axis, len(xi)) for x, axis in zip(tensors(*xi), axes, strict=True)]
    if not sparse:
        # One layout for all, so that a formula in them sends nothing. Earlier axes have first pick.
        mapping: list[tuple[int, ...]] = []
        for line in map(lines.__getitem__, axes):
            mapping.append(tuple(d for d in line.dist_attr.sharded_dims if d not in sum(mapping, ())))
        shape, mesh = [lines[index].size for index in axes], lines[0].mesh
        lines = [full(shape, line, mesh, DistAttr(mesh, mapping)) for line in lines]
    return lines if sparse and not copy else tuple(lines)


@composes(np.ix_)
def ix_(*args: Any) -> Any:
    vectors = tensors(*(x if hasattr(x, "ndim") or np.size(x) else np.asarray(x, np.intp) for x in args))
    if any(x.ndim != 1 for x in vectors):
        raise ShapeError(f"ix_ takes vectors, but the shapes are {[x.shape for x in vectors]}")
    vectors = [np.flatnonzero(x) if x.dtype == bool else x for x in vectors]
    return tuple(_on_axis(x, axis, len(args)) for axis, x in enumerate(vectors))


@composes(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    if x.ndim != 1:
        raise ShapeError(f"vander takes a vector, but the shape is {x.shape}")
    x, columns = astype(x, np.promote_types(x.dtype, int)), len(x) if N is None else operator.index(N)
    if columns < 2:
        return np.ones_like(x, shape=len(x))[:, None].repeat(columns, 1)
    powers = np.broadcast_to(x[:, None], (len(x), columns - 1)).cumprod(1)
    powers = np.pad(powers, ((0, 0), (1, 0)), constant_values=1)
    return powers if increasing else np.flip(powers, 1)
