"""Reading and adding to rows of a table, of which this rank holds those from `first` on."""

from __future__ import annotations

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import working_dtype
from shardwise.errors import IndexingError
from shardwise.kernels.registry import accelerated

# From this many added elements, a sparse product beats `np.add.at`.
_SPARSE_PRODUCT_FROM = 2**15


@accelerated(work=lambda _: 0)
def check_ids(ids: Array, *, length: int, what: str, among: str, skip: int | None = None) -> None:
    if not ids.size or (ids.min() >= 0 and ids.max() < length):
        return
    wrong = ids[((ids < 0) | (ids >= length)) & (True if skip is None else ids != skip)]
    if wrong.size:
        raise IndexingError(f"{what} {int(wrong[0])} is out of range for the {length} {among}")


def held_rows(ids: Array, first: int, count: int, skip: int | None = None) -> tuple[Array, Array]:
    """The flat ids counted from `first`, and which of them this rank holds."""
    local = ids.reshape(-1).astype(np.int64) - first
    held = (local >= 0) & (local < count)
    return local, held if skip is None else held & (local != skip - first)


@accelerated(work=lambda table, ids: ids.size * table.shape[1] * (table.itemsize <= 4))
def look_up(table: Array, ids: Array, *, first: int, skip: int | None) -> Array:
    """Rows that another rank holds, and row `skip`, read as zeros."""
    local, held = held_rows(ids, first, len(table), skip)
    found = buffers.empty_like(table, (local.size, table.shape[1]))
    if isinstance(table, np.ndarray) and table.flags.c_contiguous and len(table):
        table.take(local, axis=0, out=found, mode="clip")
        found[~held] = 0
    else:
        found.fill(0)
        found[held] = table[local[held]]
    return found.reshape(*ids.shape, table.shape[1])


@accelerated(work=lambda table, _, values: values.size * (table.itemsize <= 4))
def add_to_rows(table: Array, ids: Array, values: Array, *, first: int, skip: int | None) -> Array:
    """table[ids] += values, where an id may repeat; `table` is C-contiguous."""
    local, held = held_rows(ids, first, len(table), skip)
    values = values.reshape(local.size, table.shape[1])
    xp = array_module(table)
    if xp is not np:
        xp.add.at(table, local[held], values[held].astype(table.dtype, copy=False))
        return table
    if values.size < _SPARSE_PRODUCT_FROM and table.itemsize > 2:
        # Only a flat `add.at` takes NumPy's fast loop.
        places = (local[held] * table.shape[1])[:, None] + np.arange(table.shape[1])
        np.add.at(table.reshape(-1), places.ravel(), values[held].astype(table.dtype, copy=False).ravel())
        return table
    from scipy.sparse import csr_array

    order = np.flatnonzero(held)
    order = order[np.argsort(local[order], kind="stable")]
    touched, starts = np.unique(local[order], return_index=True)
    ones = np.ones(order.size, working_dtype(table.dtype))
    picker = csr_array((ones, order, np.append(starts, order.size)), shape=(touched.size, local.size))
    table[touched] = table[touched] + picker @ buffers.contiguous(values, ones.dtype)
    return table
