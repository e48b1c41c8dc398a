"""Adding the product of a few rows to a large matrix, as in accumulating a micro-batch's weight gradient."""

import numpy as np

from shardwise.comm.devices import Array
from shardwise.runtime.kernels.blas import has_narrow_blas
from shardwise.runtime.kernels.tuning import tunable
from shardwise.runtime.kernels.vectors import STREAMED_FROM_ELEMENTS

# With fewer rows or more, BLAS is as fast.
_ROWS = range(16, 129)


def is_shallow(total: Array, rows: int) -> bool:
    """Whether the fused loop beats BLAS. Its tile would leave registers wider than AVX2's half used."""
    is_large = total.size >= STREAMED_FROM_ELEMENTS and min(total.shape) >= 64
    return is_large and rows in _ROWS and total.dtype == np.float32 and has_narrow_blas()


@tunable
def add_shallow_product(total: Array, x: Array, y: Array) -> Array:
    """total += x.T @ y, for C-contiguous float32 matrices."""
    total += x.T @ y
    return total
