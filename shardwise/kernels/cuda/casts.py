"""Changing a block's dtype."""

from __future__ import annotations

import numpy as np

from shardwise.backend.devices import Array


def convert(x: Array, dtype: np.dtype) -> Array:
    # In CuPy 13, only `astype` drops an imaginary part; an assignment does not compile.
    return x.astype(dtype, order="C") if x.dtype.kind == "c" else NotImplemented
