"""A large float32 product. Both factors are packed piece by piece, so that the sums read only near caches."""

from shardwise.backend.devices import Array
from shardwise.kernels import blas
from shardwise.kernels.cpu import narrow_product, wide_product


def packed_product(out: Array, x: Array, y: Array, *, adds: bool) -> Array:
    # The loops take factors with dense rows, which stand for their transposes where they are flipped.
    flip_x, flip_y = x.strides[1] != x.itemsize, y.strides[1] != y.itemsize
    loop = wide_product if blas.has_wide_blas() else narrow_product
    loop.multiply(x.T if flip_x else x, y.T if flip_y else y, flip_x, flip_y, out, adds)
    return out
