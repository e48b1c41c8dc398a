"""Large float32 products, on processors where a fused loop is faster than OpenBLAS."""

import numpy as np

from shardwise.backend.devices import Array
from shardwise.kernels import blas
from shardwise.kernels.registry import accelerated

# No loop takes fewer, so small products are spared the other checks.
_FROM_MULTIPLICATIONS = 2**22
# Much of the gain is in packing, which is a small part of a product whose sides are all long.
_LONG = 2000
WIDE_TILE_COLUMNS = 64


def is_packed(x: Array, y: Array, *, adds: bool = False) -> bool:
    """Whether a fused loop beats BLAS on these two matrices of one dtype."""
    if x.size * y.shape[1] < _FROM_MULTIPLICATIONS or x.dtype != np.float32 or type(x) is not np.ndarray:
        return False
    sides = len(x), len(y), y.shape[1]
    return (_suits_wide(*sides) and blas.has_wide_blas()) or (
        _suits_narrow(*sides, adds) and blas.has_narrow_blas()
    )


def _suits_wide(rows: int, depth: int, columns: int) -> bool:
    return (
        rows * depth * columns >= 2**26
        and rows * columns >= 2**14
        and 32 <= min(rows, depth, columns) < _LONG
        # The loop computes whole tiles, so it loses where much of the last one is unused.
        and -columns % WIDE_TILE_COLUMNS <= columns / 8
    )


def _suits_narrow(rows: int, depth: int, columns: int, adds: bool) -> bool:
    if adds and 16 <= depth <= 128 and rows * columns >= 2**18:
        # As in accumulating a micro-batch's weight gradient, where BLAS would wait for the total's memory.
        return min(rows, columns) >= 64
    is_large = rows * depth * columns >= 2**27 and min(rows, columns) >= 256
    return is_large and 16 <= min(rows, depth, columns) < _LONG


@accelerated(work=lambda out, x, _: out.size * x.shape[1])
def packed_product(out: Array, x: Array, y: Array, *, adds: bool) -> Array:
    """out = x @ y, or += that. `out` is C-contiguous, and each factor is dense along one axis."""
    out[...] = out + x @ y if adds else x @ y
    return out
