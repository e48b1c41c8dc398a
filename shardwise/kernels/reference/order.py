"""Sorting, merging and picking the extremes of local arrays. NaN counts as the greatest value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import bfloat16
from shardwise.kernels.registry import accelerated


def comparable(x: Array) -> Array:
    """CuPy cannot sort bfloat16, and NumPy leaves its NaNs in the middle."""
    return x.astype(np.float32) if x.dtype == bfloat16 else x


def _kind(x: Array, kind: str | None) -> dict[str, Any]:
    """CuPy's sort is always stable, and takes no `kind`."""
    return {"kind": kind} if isinstance(x, np.ndarray) else {}


def sort(x: Array, axis: int = -1, kind: str | None = None) -> Array:
    """In a dtype that is `comparable`."""
    result = buffers.copy(x, np.float32 if x.dtype == bfloat16 else None)
    result.sort(axis, **_kind(x, kind))
    return result


def argsort(x: Array, axis: int = -1, kind: str | None = "stable") -> Array:
    return comparable(x).argsort(axis, **_kind(x, kind))


def at(slices: Array, positions: Array) -> Array:
    """Each row at its own positions."""
    return slices[array_module(slices).arange(len(slices))[:, None], positions]


@accelerated
def merge(runs: Array, lengths: Sequence[int], kind: str | None) -> Array:
    """Sort a vector, which the caller gives up, of sorted runs with these lengths."""
    runs.sort(**_kind(runs, kind))
    return runs


def extremes(slices: Array, k: int, largest: bool) -> Array:
    """The positions of the k largest or smallest in each row, in order. Ties go to the lower position."""
    xp, slices, length = array_module(slices), comparable(slices), slices.shape[1]
    if xp is np and 0 < 8 * k < length:
        kept = _unordered_extremes(slices, k, largest)
        return at(kept, extremes(at(slices, kept), k, largest))
    if not largest:
        return argsort(slices)[:, :k]
    return length - 1 - argsort(slices[:, ::-1])[:, ::-1][:, :k]


def _unordered_extremes(slices: np.ndarray, k: int, largest: bool) -> np.ndarray:
    kth = slices.shape[1] - k if largest else k - 1
    last = np.partition(slices, kth)[:, kth, None]
    is_nan, last_is_nan = slices != slices, last != last
    kept = (slices > last) | (is_nan > last_is_nan) if largest else (slices < last) | (is_nan < last_is_nan)
    rows, columns = np.nonzero((slices == last) | (is_nan & last_is_nan))
    is_early = np.arange(len(rows)) - np.searchsorted(rows, rows) < (k - kept.sum(axis=1))[rows]
    kept[rows[is_early], columns[is_early]] = True
    return np.nonzero(kept)[1].reshape(len(slices), k)
