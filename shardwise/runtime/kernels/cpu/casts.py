"""Conversion between float32 and bfloat16."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array
from shardwise.runtime.kernels.cpu.jit import compiled
from shardwise.runtime.kernels.cpu.lanes import WIDTH, load, store
from shardwise.runtime.kernels.cpu.operands import flat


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
