"""The dtypes that tensors hold, and how terms of each are reduced."""

from typing import Any

import ml_dtypes
import numpy as np

from shardwise.errors import DTypeError

bfloat16 = np.dtype(ml_dtypes.bfloat16)
HALF_FLOATS = frozenset({np.dtype(np.float16), bfloat16})

# NumPy's own ufuncs keep NaN in max and min, treat bool as logic and wrap integers; MPI's ops do not.
REDUCERS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


def as_dtype(dtype: Any) -> np.dtype:
    """A supported dtype, in this machine's byte order."""
    try:
        found = np.dtype(dtype)
    except TypeError:
        raise DTypeError(f"{dtype!r} is not a dtype") from None
    if found.kind not in "biufc" and found != bfloat16:
        raise DTypeError(f"a DistTensor holds numbers or bools, not {found}; convert the data first")
    return found if found.isnative else found.newbyteorder("=")


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == bfloat16


def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or dtype == bfloat16


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which sums of `dtype` are taken: 16-bit floats accumulate in float32."""
    return np.dtype(np.float32) if dtype in HALF_FLOATS else dtype


def identity(reduction: str, dtype: np.dtype) -> Any:
    """The term that leaves a reduction unchanged."""
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if dtype.kind == "b":
        return reduction == "min"
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if reduction == "min" else np.iinfo(dtype).min
    bound = np.inf if reduction == "min" else -np.inf
    return complex(bound, bound) if dtype.kind == "c" else bound
