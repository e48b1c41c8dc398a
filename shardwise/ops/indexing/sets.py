"""Sets of numbers, and the sorts that are made of other sorts."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.errors import ShapeError
from shardwise.ops.composing import ask_numpy, composes, tensors


def _members(x: Any, assume_unique: bool) -> Any:
    return x.ravel() if assume_unique else np.unique(x)


@composes(np.union1d)
def union1d(ar1: Any, ar2: Any) -> Any:
    return np.unique(np.concatenate(tensors(ar1, ar2), axis=None))


@composes(np.intersect1d)
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    if not return_indices:
        merged = np.sort(np.concatenate([_members(x, assume_unique) for x in tensors(ar1, ar2)]))
        return merged[1:][merged[1:] == merged[:-1]]
    (first, in_first), (second, in_second) = (np.unique(x, return_index=True) for x in tensors(ar1, ar2))
    shared, also_shared = np.isin(first, second), np.isin(second, first)
    values = first[shared].astype(np.result_type(first, second))
    return values, in_first[shared], in_second[also_shared]


@composes(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    first, second = tensors(ar1, ar2)
    first = _members(first, assume_unique)
    return first[np.isin(first, second, invert=True)]


@composes(np.setxor1d)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    merged = np.sort(np.concatenate([_members(x, assume_unique) for x in tensors(ar1, ar2)]))
    if not merged.size:
        return merged
    steps = np.pad(merged[1:] != merged[:-1], 1, constant_values=True)
    return merged[steps[1:] & steps[:-1]]


@composes(np.sort_complex)
def sort_complex(a: Any) -> Any:
    return np.sort(a).astype(ask_numpy(np.sort_complex, np.empty(0, a.dtype)).dtype)


@composes(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Any:
    first, *others = tensors(*keys)
    if any(key.shape != first.shape for key in others):
        raise ShapeError(f"lexsort takes keys of one shape, not {[key.shape for key in (first, *others)]}")
    if not first.ndim:
        return np.zeros_like(first, np.intp)
    order = np.argsort(first, axis, stable=True)
    for key in others:
        by_key = np.argsort(np.take_along_axis(key.detach(), order, axis), axis, stable=True)
        order = np.take_along_axis(order, by_key, axis)
    return order
