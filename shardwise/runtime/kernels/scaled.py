"""y + x * factor, with NumPy's roundings and warnings."""

from typing import Any

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array
from shardwise.runtime.kernels.tuning import once_repaid, tunable


@tunable(work=once_repaid)
def add_scaled(y: Array, x: Array, factor: Any, *, out: Array = None) -> Array:
    """`out` may be y or x."""
    out = buffers.empty_like(y) if out is None else out
    return np.add(y, np.multiply(x, factor, out=buffers.empty_like(y) if out is y else out), out=out)
