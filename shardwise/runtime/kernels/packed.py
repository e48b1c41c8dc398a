"""Large float32 products, on processors where a fused loop is faster than OpenBLAS."""

import numpy as np

from shardwise.comm.devices import Array
from shardwise.runtime.kernels.blas import has_wide_blas
from shardwise.runtime.kernels.tuning import tunable

_FROM_MULTIPLICATIONS = 2**26
_FROM_RESULT_ELEMENTS = 2**14
# Much of the gain is in packing, which is a small part of a product whose sides are all long.
_SHORTEST_SIDES = range(32, 2000)
# The loop computes whole tiles, so it loses where the last one's unused columns are a large part of the work.
TILE_COLUMNS, _MOST_UNUSED = 64, 1 / 8


def is_packed(x: Array, y: Array) -> bool:
    """Whether the fused loop beats BLAS on these two matrices of one dtype."""
    return (
        x.size * y.shape[1] >= _FROM_MULTIPLICATIONS
        and len(x) * y.shape[1] >= _FROM_RESULT_ELEMENTS
        and min(*x.shape, y.shape[1]) in _SHORTEST_SIDES
        and -y.shape[1] % TILE_COLUMNS <= _MOST_UNUSED * y.shape[1]
        and x.dtype == np.float32
        and type(x) is np.ndarray
        and has_wide_blas()
    )


@tunable(work=lambda out, x, _: out.size * x.shape[1])
def packed_product(out: Array, x: Array, y: Array, *, adds: bool) -> Array:
    """out = x @ y, or += that. `out` is C-contiguous, and each factor is dense along one axis."""
    out[...] = out + x @ y if adds else x @ y
    return out
