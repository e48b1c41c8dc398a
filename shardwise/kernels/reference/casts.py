"""Changing a block's dtype."""

from __future__ import annotations

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.backend.dtypes import bfloat16
from shardwise.kernels.registry import accelerated

_SLOW_IN_NUMPY = {np.dtype(np.float32), bfloat16}


@accelerated(work=lambda x, dtype: x.size if {x.dtype, dtype} == _SLOW_IN_NUMPY else 0)
def convert(x: Array, dtype: np.dtype) -> Array:
    """A copy in C order."""
    return buffers.copy(x, dtype)


def dense(x: Array, dtype: np.dtype) -> Array:
    """In C order and as `dtype`; x itself if it is so already."""
    return x if x.dtype == dtype and x.flags.c_contiguous else convert(x, dtype)
