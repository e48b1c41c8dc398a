"""y + x * factor, with NumPy's roundings and warnings."""

import sys
from typing import Any

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array
from shardwise.runtime.kernels.tuning import tunable

# A second pass over this many elements takes about as long as loading the compiler.
_REPAID_AFTER_ELEMENTS = 2**29
_elements_so_far = 0


def _repaid_elements(y: Array, *_: Any) -> int:
    """The twin gives the same bits, so each rank may choose by itself."""
    global _elements_so_far
    _elements_so_far += y.size
    return y.size if "numba" in sys.modules or _elements_so_far > _REPAID_AFTER_ELEMENTS else 0


@tunable(work=_repaid_elements)
def add_scaled(y: Array, x: Array, factor: Any, *, out: Array = None) -> Array:
    """`out` may be y or x."""
    out = buffers.empty_like(y) if out is None else out
    return np.add(y, np.multiply(x, factor, out=buffers.empty_like(y) if out is y else out), out=out)
