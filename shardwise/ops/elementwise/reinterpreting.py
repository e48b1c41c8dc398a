"""Reading a tensor's bytes in another way: `x.view(dtype)` and `x.byteswap()`."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.backend.dtypes import as_dtype
from shardwise.errors import DTypeError, ShapeError
from shardwise.layout import Shape
from shardwise.ops.creation import stated_dtype
from shardwise.ops.elementwise.in_place import refuse_selection, write
from shardwise.rules import Signature
from shardwise.runtime.dispatch import declare
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.views import mark_view


def _signature(x: Shape, *, dtype: np.dtype, count: int) -> Signature:
    return Signature.along([x], [len(x) - 1], (*x[:-1], count))


@declare("reinterpret", _signature, dtype=stated_dtype)
def _reinterpret(x: Array, *, dtype: np.dtype, count: int) -> Array:
    """The bytes along the last axis, as `count` elements of `dtype`."""
    return buffers.copy(x).reshape(-1).view(dtype).reshape(*x.shape[:-1], count)


def view(x: DistTensor, dtype: Any = None) -> DistTensor:
    """A tensor of its own, as every result is."""
    new = x.dtype if dtype is None else as_dtype(dtype)
    if dtype is not None and not np.dtype(dtype).isnative:
        raise DTypeError(f"a tensor's bytes are in this machine's order; use x.byteswap().view({new.name!r})")
    if new == x.dtype:
        result = x.copy()
    else:
        group = max(x.itemsize, new.itemsize)
        groups, rest = divmod((x.shape or (1,))[-1] * x.itemsize, group)
        if rest or (not x.ndim and new.itemsize != x.itemsize):
            raise ShapeError(f"the last axis of {x.dtype}{list(x.shape)} does not divide into {new} elements")
        grouped = x.detach().reshape(*x.shape[:-1], groups, group // x.itemsize)
        count = group // new.itemsize
        result = _reinterpret(grouped, dtype=new, count=count).reshape(
            (*x.shape[:-1], groups * count)[: x.ndim]
        )
    return mark_view(result, x, True)


def byteswap(x: DistTensor, inplace: bool = False) -> DistTensor:
    halves = 2 if x.dtype.kind == "c" else 1
    raw = view(x[..., None], np.uint8).reshape(*x.shape, halves, x.itemsize // halves)
    swapped = view(np.flip(raw, -1).reshape(*x.shape, x.itemsize), x.dtype).reshape(x.shape).copy()
    if not inplace:
        return swapped
    refuse_selection(x, "byteswap")
    return write(x, swapped, "byteswap")
