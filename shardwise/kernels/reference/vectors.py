"""A vector times a large matrix of float32 or bfloat16, as in generating a token."""

import numpy as np

from shardwise.backend.devices import Array
from shardwise.backend.dtypes import bfloat16
from shardwise.kernels.blas import thread_count
from shardwise.kernels.registry import accelerated

# From this many elements, a matrix is unlikely to be in a near cache.
STREAMED_FROM_ELEMENTS = 2**18
_SINGLES = frozenset({np.dtype(np.float32), bfloat16})


def is_streamed(vector: Array, matrix: Array) -> bool:
    """Whether the fused loop beats BLAS: on a large matrix, where BLAS too has only one thread."""
    return (
        matrix.size >= STREAMED_FROM_ELEMENTS
        and min(matrix.shape) >= 64
        and type(matrix) is np.ndarray
        and vector.dtype == matrix.dtype
        and matrix.dtype in _SINGLES
        and thread_count() == 1
    )


@accelerated(work=lambda _, matrix: matrix.size)
def vector_product(vector: Array, matrix: Array) -> Array:
    return (np.asarray(vector, np.float32) @ np.asarray(matrix, np.float32)).astype(matrix.dtype)
