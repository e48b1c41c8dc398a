"""Holds kernels that run on CuPy to NumPy's dtypes.

CuPy 13 promotes by a scalar's value, so one call could give another dtype than the next, and its floor of an
integer is a float. In CuPy 14, functions such as `where` turn bfloat16 into float32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, cupy_major_version, device_of, module_for, require_ufunc
from shardwise.backend.dtypes import is_float
from shardwise.errors import DTypeError
from shardwise.layout import TensorSpec

_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)


def with_numpy_dtypes(kernel: Callable[..., Any], outputs: Sequence[TensorSpec | None]) -> Callable[..., Any]:
    if isinstance(kernel, np.ufunc):
        return partial(_run_ufunc, kernel)

    def run(*blocks: Any, **attrs: Any) -> Any:
        module_for("cuda")  # this may be the thread's first op
        result = kernel(*blocks, **attrs)
        return (
            _as_declared(result, outputs[0])
            if len(outputs) == 1
            else list(map(_as_declared, result, outputs))
        )

    return run


def _as_declared(result: Array, spec: TensorSpec | None) -> Array:
    """Only a float's width is put right. Any other difference is the kernel's fault, and is reported."""
    if spec is None or device_of(result) == "cpu" or result.dtype == spec.dtype:
        return result
    return result.astype(spec.dtype) if is_float(result.dtype) and is_float(spec.dtype) else result


def _run_ufunc(ufunc: np.ufunc, *operands: Any, **options: Any) -> Array | tuple[Array, ...]:
    loop = ufunc.resolve_dtypes((*map(_kind, operands), *[None] * ufunc.nout))
    if ufunc in _LOGICAL:
        # CuPy's take no complex numbers.
        operands = _cast(operands, [np.dtype(bool)] * ufunc.nin)
    # A comparison takes any Python integer, even one that the array's dtype cannot hold.
    elif cupy_major_version() < 14 and loop[-1].kind != "b":
        operands = _cast(operands, loop[: ufunc.nin])
    try:
        result = require_ufunc("cuda", ufunc)(*operands, **options)
    except TypeError as error:
        if not str(error).startswith("Wrong type"):
            raise
        raise DTypeError(
            f"CuPy has no {ufunc.__name__} for {loop[0]}; compute it on the host, after x.to('cpu')"
        ) from None
    return result.astype(loop[-1], copy=False) if ufunc.nout == 1 else _cast(result, loop[ufunc.nin :])


def clip_on_gpu(x: Any, low: Any, high: Any) -> Array:
    """CuPy's own takes no complex numbers, no bound beyond the dtype, and not always a missing one."""
    if np.dtype(_kind(x)).kind in "iu":
        limits = np.iinfo(_kind(x))
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    dtype = np.result_type(*(getattr(given, "dtype", given) for given in (x, low, high) if given is not None))
    cupy = module_for("cuda")
    clipped = cupy.array(x, dtype) if low is None and high is None else x
    for bound, nearer in ((low, cupy.maximum), (high, cupy.minimum)):
        if bound is not None:
            clipped = nearer(*_cast((clipped, bound), (dtype, dtype)))
    return clipped


def _cast(values: Sequence[Any], dtypes: Sequence[np.dtype]) -> tuple[Any, ...]:
    return tuple(
        dtype.type(x) if device_of(x) == "cpu" else x.astype(dtype, copy=False)
        for x, dtype in zip(values, dtypes, strict=True)
    )


def _kind(operand: Any) -> Any:
    """Python's numbers have no dtype, and promote weakly."""
    return np.dtype(bool) if type(operand) is bool else getattr(operand, "dtype", type(operand))
