"""CuPy's ufuncs, held to NumPy's dtypes.

CuPy 13 promotes by a scalar's value, so one call could give another dtype than the next, and some of its
loops differ from NumPy's (the floor of an integer is a float).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.comm.devices import Array, cupy_major_version, device_of


def as_numpy_would(ufunc: np.ufunc, *operands: Any, **options: Any) -> Array | tuple[Array, ...]:
    loop = ufunc.resolve_dtypes((*map(_kind, operands), *[None] * ufunc.nout))
    # A comparison takes any Python integer, even one that the array's dtype cannot hold.
    if cupy_major_version() < 14 and loop[-1].kind != "b":
        operands = tuple(
            dtype.type(x) if device_of(x) == "cpu" else x.astype(dtype, copy=False)
            for x, dtype in zip(operands, loop, strict=False)
        )
    result = ufunc(*operands, **options)
    if ufunc.nout == 1:
        return result.astype(loop[-1], copy=False)
    return tuple(
        part.astype(dtype, copy=False) for part, dtype in zip(result, loop[ufunc.nin :], strict=True)
    )


def _kind(operand: Any) -> Any:
    """Python's numbers have no dtype, and promote weakly."""
    return np.dtype(bool) if type(operand) is bool else getattr(operand, "dtype", type(operand))
