"""Reading and adding to rows of a table, and checking ids without making the host wait."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

import numpy as np

from shardwise.backend.buffers import contiguous, empty_like
from shardwise.backend.devices import Array, array_module, deferred_checks
from shardwise.errors import IndexingError
from shardwise.kernels.cuda.launch import fits, over_elements, over_rows

# Finding repeats takes time quadratic in the ids of one launch.
IDS_PER_LAUNCH = 4096

# What the GPU has found since the host last looked, by the wording of the error.
_records: dict[tuple[str, int, str], Array] = {}


def check_ids(ids: Array, *, length: int, what: str, among: str, skip: int | None = None) -> None:
    if not ids.size:
        return
    key = (what, length, among)
    if key not in _records:
        _records[key] = array_module(ids).zeros(2, np.int64)
    limits = int(length), skip is not None, int(skip or 0)
    over_elements("rows.check_ids", (), _records[key], contiguous(ids, np.int64), *limits, size=ids.size)


def raise_for_wrong_ids() -> None:
    while _records:
        (what, length, among), record = _records.popitem()
        found, wrong = record.get().tolist()
        if found:
            raise IndexingError(
                f"{what} {wrong} is out of range for the {length} {among}. A GPU reports this when a value "
                "is next read, so the op lies earlier in the program; with device='cpu' it raises in place"
            )


def _fail_for_wrong_ids() -> None:
    """For a program that ends without reading a value. Python ignores what exit handlers raise."""
    try:
        raise_for_wrong_ids()
    except IndexingError as error:
        sys.excepthook(type(error), error, None)
        sys.stdout.flush()
        os._exit(1)


deferred_checks.append(raise_for_wrong_ids)
atexit.register(_fail_for_wrong_ids)


def look_up(table: Array, ids: Array, *, first: int, skip: int | None) -> Array:
    if not fits(table) or not ids.size:
        return NotImplemented
    found = empty_like(table, (*ids.shape, table.shape[1]))
    arguments = found, contiguous(table), contiguous(ids, np.int64), *_held(table, first, skip)
    over_rows("rows.look_up", (table.dtype,), *arguments, rows=ids.size, columns=table.shape[1])
    return found


def add_to_rows(table: Array, ids: Array, values: Array, *, first: int, skip: int | None) -> Array:
    if table.dtype.kind == "c":
        real = table.real.dtype
        add_to_rows(table.view(real), ids, contiguous(values, table.dtype).view(real), first=first, skip=skip)
        return table
    # What is left to CuPy's atomic adds is integers, whose order does not matter.
    if not fits(table):
        return NotImplemented
    values = values if fits(table, values) else contiguous(values, table.dtype)
    ids, columns = contiguous(ids, np.int64).reshape(-1), table.shape[1]
    values, types = contiguous(values).reshape(ids.size, columns), (table.dtype, values.dtype)
    for start in range(0, ids.size, IDS_PER_LAUNCH):
        some = ids[start : start + IDS_PER_LAUNCH]
        arguments = table, values[start:], some, *_held(table, first, skip)
        over_rows("rows.add_to_rows", types, *arguments, rows=some.size, columns=columns)
    return table


def _held(table: Array, first: int, skip: int | None) -> tuple[Any, ...]:
    return int(first), len(table), -1 if skip is None else int(skip)
