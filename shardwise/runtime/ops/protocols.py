"""NumPy's `__array_ufunc__` and `__array_function__`, and the in-place operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.errors import DTypeError, ShapeError
from shardwise.runtime.dispatch import check_writable
from shardwise.runtime.ops.elementwise import astype, ufunc_op
from shardwise.runtime.ops.moves import moved
from shardwise.runtime.registry import HANDLERS, implements
from shardwise.runtime.tensor import DistTensor


@implements("ufunc")
def call_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
    if method != "__call__" or options or (ufunc.signature and ufunc not in HANDLERS):
        raise DTypeError(f"{ufunc.__name__}.{method} with {options} is not supported on a DistTensor")
    result = ufunc_op(ufunc)(*inputs)
    if out is None:
        return result
    (target,) = out
    check_writable(target)
    if result.shape != target.shape:
        raise ShapeError(f"a result of shape {result.shape} does not fit the output's shape {target.shape}")
    target._become(moved(astype(result, target.dtype), target.dist_attr, ufunc.__name__))
    return target


@implements("function")
def call_function(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if function not in HANDLERS:
        raise DTypeError(f"{function.__name__} is not supported on a DistTensor")
    return HANDLERS[function](*args, **options)


@implements(np.shape)
def _shape(a: DistTensor) -> tuple[int, ...]:
    return a.shape


@implements(np.ndim)
def _ndim(a: DistTensor) -> int:
    return a.ndim


@implements(np.size)
def _size(a: DistTensor, axis: Any = None) -> int:
    return int(np.prod([a.shape[i] for i in np.atleast_1d(axis)])) if axis is not None else a.size


@implements(np.result_type)
def _result_type(*values: Any) -> np.dtype:
    return np.result_type(*(value.dtype if isinstance(value, DistTensor) else value for value in values))
