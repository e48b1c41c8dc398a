"""Changing a block's dtype."""

from __future__ import annotations

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array
from shardwise.comm.dtypes import bfloat16
from shardwise.runtime.kernels.tuning import tunable

_SLOW_IN_NUMPY = {np.dtype(np.float32), bfloat16}


@tunable(work=lambda x, dtype: x.size if {x.dtype, dtype} == _SLOW_IN_NUMPY else 0)
def convert(x: Array, dtype: np.dtype) -> Array:
    """A copy in C order."""
    return buffers.copy(x, dtype)


def dense(x: Array, dtype: np.dtype) -> Array:
    """In C order and as `dtype`; x itself if it is so already."""
    return x if x.dtype == dtype and x.flags.c_contiguous else convert(x, dtype)
