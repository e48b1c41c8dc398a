"""Which blocks the compiled loops take, and the form in which they take them."""

from __future__ import annotations

import math

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.dtypes import bfloat16


def are_single(*blocks: np.ndarray | None) -> bool:
    """Whether the blocks that are present hold floats that loops load as float32."""
    return all(block is None or block.dtype == np.float32 or block.dtype == bfloat16 for block in blocks)


def flat(block: np.ndarray | None) -> np.ndarray | None:
    """Copied if need be. A twin never declines for strides: replicas may differ in those, but not in bits."""
    return None if block is None else buffers.contiguous(block).reshape(-1)


def matrix(block: np.ndarray, axis: int = -1) -> np.ndarray:
    """With the axes from `axis` on as its rows. Copied if need be."""
    return buffers.contiguous(block).reshape(math.prod(block.shape[:axis]), math.prod(block.shape[axis:]))
