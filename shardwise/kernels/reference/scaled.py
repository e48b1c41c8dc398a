"""y + x * factor, with NumPy's roundings and warnings."""

from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.kernels.registry import accelerated, once_repaid


@accelerated(work=once_repaid)
def add_scaled(y: Array, x: Array, factor: Any, *, out: Array = None) -> Array:
    """`out` may be y or x."""
    out = buffers.empty_like(y) if out is None else out
    return np.add(y, np.multiply(x, factor, out=buffers.empty_like(y) if out is y else out), out=out)
