"""NumPy's functions that change a tensor at indices: `ufunc.at` and `put_along_axis`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from shardwise.errors import raise_as_own
from shardwise.layout import normalize_axis, resized
from shardwise.ops.indexing.gather import aligned_shape, with_positions
from shardwise.ops.indexing.keys import setitem
from shardwise.ops.shape.axes import broadcast_to, ravel, reshape
from shardwise.runtime.operands import as_tensor
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor


def _at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> Any:
    if not isinstance(a, DistTensor):
        return NotImplemented
    values = None if b is None else as_tensor(b, a)
    try:
        ufunc.at(np.empty(0, a.dtype), [], *([] if values is None else [np.empty(0, values.dtype)]))
    except (TypeError, ValueError) as error:
        raise_as_own(error, f"{ufunc.__name__}.at")
    setitem(a, indices, values, ufunc)
    return None


for _ufunc in vars(np).values():
    if isinstance(_ufunc, np.ufunc) and _ufunc.signature is None and _ufunc.nout == 1:
        implements((_ufunc, "at"))(partial(_at, _ufunc))


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> Any:
    if not isinstance(arr, DistTensor):
        return NotImplemented
    if axis is None:
        flat = ravel(arr)
        put_along_axis(flat, indices, values, 0)
        return setitem(arr, ..., reshape(flat, arr.shape))
    index, axis = as_tensor(indices, arr), normalize_axis(axis, arr.ndim)
    others = aligned_shape("put_along_axis", arr, index, axis)
    key: list[Any] = with_positions(broadcast_to(index, resized(others, axis, index.shape[axis])), axis)
    # An axis of length 1 is broadcast against the index.
    key = [np.zeros_like(part) if a != axis and arr.shape[a] == 1 else part for a, part in enumerate(key)]
    return setitem(arr, tuple(key), values)
