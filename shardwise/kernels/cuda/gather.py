"""Writing at indices that may repeat. Left to CuPy, the order of the writes would vary from run to run."""

from __future__ import annotations

import math

import numpy as np

from shardwise.backend.buffers import contiguous
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import is_inexact, working_dtype
from shardwise.kernels.cuda.rows import add_to_rows


def scatter(target: Array, places: tuple[Array, ...], values: Array, *, adds: bool) -> None:
    if not values.size:
        return
    xp, flat = array_module(target), places[0]
    for index, length in zip(places[1:], target.shape[1:], strict=False):
        flat = flat * length + index
    # Counted from the end, the first occurrence of an index is the write that NumPy lets win.
    _, from_the_end, groups = xp.unique(flat[::-1], return_index=True, return_inverse=True)
    last = flat.size - 1 - from_the_end
    touched = tuple(index[last] for index in places)
    target[touched] = _added(target[touched], groups[::-1], values) if adds else values[last]


def _added(rows: Array, groups: Array, values: Array) -> Array:
    # Integer sums wrap alike in any width and any order.
    dtype = working_dtype(rows.dtype) if is_inexact(rows.dtype) else np.dtype(np.uint64)
    totals, terms = (contiguous(x, dtype).reshape(len(x), math.prod(rows.shape[1:])) for x in (rows, values))
    if dtype.kind == "u":
        array_module(rows).add.at(totals, groups, terms)
    else:
        add_to_rows(totals, groups, terms, first=0, skip=None)
    return totals.reshape(rows.shape)
