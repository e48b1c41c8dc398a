"""Which blocks the compiled loops take, and the form in which they take them."""

from __future__ import annotations

import math

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.backend.dtypes import bfloat16


def are_single(*blocks: np.ndarray | None) -> bool:
    """Whether the blocks that are present hold floats that loops load as float32."""
    return all(block is None or block.dtype == np.float32 or block.dtype == bfloat16 for block in blocks)


def flat(block: Array) -> Array:
    """Copied if need be. A twin never declines for strides: replicas may differ in those, but not in bits."""
    return None if block is None else (block if block.flags.c_contiguous else buffers.copy(block)).ravel()


def matrix(block: np.ndarray, axis: int = -1) -> np.ndarray:
    """With the axes from `axis` on as its rows. Copied if need be."""
    return buffers.contiguous(block).reshape(math.prod(block.shape[:axis]), math.prod(block.shape[axis:]))
