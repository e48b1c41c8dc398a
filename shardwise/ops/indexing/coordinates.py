"""Making indices, and converting between flat ones and coordinates."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.layout import Shape, as_shape
from shardwise.ops.composing import NoRule, composes, indices_along, read, refuse, tensors
from shardwise.ops.elementwise.ufuncs import astype


def _steps(shape: Shape, order: str) -> list[int]:
    if order not in ("C", "F") or not 0 < math.prod(shape) <= np.iinfo(np.intp).max or not shape:
        raise NoRule
    return [math.prod(shape[axis + 1 :] if order == "C" else shape[:axis]) for axis in range(len(shape))]


def _integers(x: Any, name: str) -> Any:
    if x.dtype.kind not in "biu":
        raise DTypeError(f"{name} takes integers, not {x.dtype}")
    return astype(x, np.intp)


@composes(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> Any:
    flat, shape = _integers(indices, "unravel_index"), as_shape(read(shape, "unravel_index"))
    steps, size = _steps(shape, order), math.prod(shape)
    refuse((flat < 0) | (flat >= size), ArgumentError, f"unravel_index: an index is not in range({size})")
    return tuple(flat // step % length for step, length in zip(steps, shape, strict=True))


@composes(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Any:
    shape, coordinates = as_shape(read(dims, "ravel_multi_index")), tensors(*multi_index)
    modes, steps = [mode] * len(shape) if isinstance(mode, str) else mode, _steps(shape, order)
    if not len(coordinates) == len(modes) == len(shape) or not set(modes) <= {"raise", "wrap", "clip"}:
        raise ArgumentError(
            f"ravel_multi_index needs a coordinate, and 'raise', 'wrap' or 'clip', for each axis of {shape}"
        )
    flat = 0
    for x, length, step, rule in zip(coordinates, shape, steps, modes, strict=True):
        x = _integers(x, "ravel_multi_index")
        if rule == "raise":
            refuse((x < 0) | (x >= length), ArgumentError, f"a coordinate is not in range({length})")
        flat = flat + step * (
            x % length if rule == "wrap" else x.clip(0, length - 1) if rule == "clip" else x
        )
    return flat


@composes(np.diag_indices_from)
def diag_indices_from(arr: Any) -> Any:
    if arr.ndim < 2 or len(set(arr.shape)) > 1:
        raise ShapeError(f"diag_indices_from takes two or more axes of one length, not shape {arr.shape}")
    axis = max(range(arr.ndim), key=arr.dist_attr.part_count)
    return tuple(indices_along(arr, axis) for _ in arr.shape)


def _everywhere(arr: Any) -> Any:
    if arr.ndim != 2:
        raise ShapeError(f"the indices of a triangle are those of a matrix, but the shape is {arr.shape}")
    return np.ones_like(arr, bool)


@composes(np.tril_indices_from)
def tril_indices_from(arr: Any, k: int = 0) -> Any:
    return np.nonzero(np.tril(_everywhere(arr), k))


@composes(np.triu_indices_from)
def triu_indices_from(arr: Any, k: int = 0) -> Any:
    return np.nonzero(np.triu(_everywhere(arr), k))
