"""Helpers for testing programs that use shardwise."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.devices import to_device
from shardwise.backend.dtypes import HALF_FLOATS, is_inexact
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.wrappers import unwrapped

__all__ = ["assert_close"]

# By the bytes of a real number. Sums in another order differ by some units in the last place.
_TOLERANCES = {2: 2e-2, 4: 2e-5}
_DOUBLE_TOLERANCE = 1e-10


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    check_dtype: bool = True,
) -> None:
    """Raise AssertionError, on every rank, unless tensors or arrays agree in shape, dtype and values.

    All ranks of the world make the call. Integers and bools must be equal, and floats close, by default as
    far as their precision allows; NaN equals NaN. Python numbers and lists have no dtype to check.
    """
    __tracebackhide__ = True
    check_dtype = check_dtype and hasattr(actual, "dtype") and hasattr(expected, "dtype")
    typed = [side.dtype for side in (actual, expected) if hasattr(side, "dtype")]
    got, wanted = _whole(actual), _whole(expected)
    if got.shape != wanted.shape:
        raise AssertionError(f"the shape is {got.shape}, but {wanted.shape} was expected")
    if check_dtype and got.dtype.name != wanted.dtype.name:
        raise AssertionError(
            f"the dtype is {got.dtype}, but {wanted.dtype} was expected (check_dtype=False allows that)"
        )
    default = max(map(_tolerance, typed or [got.dtype, wanted.dtype]))
    rtol, atol = default if rtol is None else rtol, default if atol is None else atol
    got, wanted = (side.astype(np.float32) if side.dtype in HALF_FLOATS else side for side in (got, wanted))
    if rtol or atol:
        np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(got, wanted)


def _whole(value: Any) -> np.ndarray:
    value = value if isinstance(value, np.ndarray) else unwrapped(value)
    return (
        value.numpy(everywhere=True) if isinstance(value, DistTensor) else np.asarray(to_device(value, "cpu"))
    )


def _tolerance(dtype: np.dtype) -> float:
    if not is_inexact(dtype):
        return 0.0
    return _TOLERANCES.get(dtype.itemsize // (2 if dtype.kind == "c" else 1), _DOUBLE_TOLERANCE)
