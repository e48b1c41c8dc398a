"""Conversion between float32 and bfloat16."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import compiled
from shardwise.kernels.cpu.operands import flat
from shardwise.kernels.cpu.simd import WIDTH, load, store


@compiled
def _copy(out: Array, x: Array) -> None:
    for at in range(0, len(out), WIDTH):
        store(out, at, load(x, at, 0))


def convert(x: Array, dtype: np.dtype) -> Any:
    if not x.flags.c_contiguous:
        return NotImplemented
    out = buffers.empty(x.shape, dtype)
    _copy(flat(out), flat(x))
    return out
