"""Looking rows up and adding to them, with no temporaries."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import compiled
from shardwise.kernels.cpu.operands import are_single, flat, matrix
from shardwise.kernels.cpu.simd import WIDTH, load, store


@compiled
def _look_up(out: Array, table: Array, ids: Array, first: int, skip: int) -> None:
    for index in range(len(ids)):
        result, local = out[index], ids[index] - first
        if 0 <= local < len(table) and ids[index] != skip:
            for at in range(0, len(result), WIDTH):
                store(result, at, load(table[local], at, 0))
        else:
            for at in range(0, len(result), WIDTH):
                store(result, at, 0)


@compiled
def _add_to_rows(table: Array, values: Array, ids: Array, first: int, skip: int) -> None:
    for index in range(len(ids)):
        local = ids[index] - first
        if 0 <= local < len(table) and ids[index] != skip:
            row, term = table[local], values[index]
            for at in range(0, len(row), WIDTH):
                store(row, at, load(row, at, 0) + load(term, at, 0))


def _wanted(ids: Array, first: int, skip: int | None) -> tuple[Any, int, int]:
    return flat(ids.astype(np.int64, copy=False)), first, -1 if skip is None else skip


def look_up(table: Array, ids: Array, *, first: int, skip: int | None) -> Any:
    # Both kernels only copy, so here strides may decide between them.
    if not are_single(table) or not table.flags.c_contiguous:
        return NotImplemented
    out = buffers.empty((*ids.shape, table.shape[1]), table.dtype)
    _look_up(matrix(out), table, *_wanted(ids, first, skip))
    return out


def add_to_rows(table: Array, ids: Array, values: Array, *, first: int, skip: int | None) -> Any:
    if table.dtype != np.float32 or not are_single(values):
        return NotImplemented
    _add_to_rows(table, matrix(values), *_wanted(ids, first, skip))
    return table
