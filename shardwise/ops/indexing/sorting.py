"""sort and argsort along an axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.backend.dtypes import bfloat16
from shardwise.errors import ArgumentError
from shardwise.layout import Shape, normalize_axis
from shardwise.ops.whole_axes import never_silently_gathered
from shardwise.rules import Signature
from shardwise.runtime.dispatch import declare
from shardwise.runtime.op import like_first
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor


def _signature(x: Shape, *, axis: int, **_: Any) -> Signature:
    return Signature.along([x], [axis])


def _comparable(dtype: np.dtype) -> np.dtype:
    """CuPy cannot sort bfloat16, and NumPy leaves its NaNs in the middle."""
    return np.dtype(np.float32) if dtype == bfloat16 else dtype


def _sort_gradient(g: DistTensor, _: Any, x: DistTensor, axis: int, **__: Any) -> tuple[Any]:
    places = _argsort(_argsort(x, axis=axis, kind="stable"), axis=axis, kind=None)
    return (np.take_along_axis(g, places, axis),)


@declare("sort", _signature, dtype=like_first, gradient=_sort_gradient, saves=(0,))
def _sort(x: Array, *, axis: int, kind: str | None) -> Array:
    result = buffers.copy(x, _comparable(x.dtype))
    result.sort(axis, **({"kind": kind} if isinstance(x, np.ndarray) else {}))
    return result.astype(x.dtype, copy=False)


@declare("argsort", _signature, dtype=lambda *_, **__: np.dtype(np.intp))
def _argsort(x: Array, *, axis: int, kind: str | None) -> Array:
    x = x.astype(_comparable(x.dtype), copy=False)
    return x.argsort(axis, **({"kind": kind} if isinstance(x, np.ndarray) else {}))


def _along(op: Any, a: DistTensor, axis: int | None, kind: Any, stable: Any) -> DistTensor:
    try:
        np.sort([], kind=kind, stable=stable)
    except ValueError as error:
        raise ArgumentError(f"{op.name}: {error}") from None
    if axis is None:
        a, axis = a.ravel(), 0
    return never_silently_gathered(
        op, op.name, a, axis=normalize_axis(axis, a.ndim), kind="stable" if stable else kind
    )


@implements(np.sort)
def sort(a: DistTensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> DistTensor:
    return _along(_sort, a, axis, kind, stable)


@implements(np.argsort)
def argsort(a: DistTensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> DistTensor:
    return _along(_argsort, a if a.ndim else a.ravel(), axis, kind, stable)
