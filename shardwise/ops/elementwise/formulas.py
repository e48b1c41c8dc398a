"""Functions that are short formulas in ufuncs."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from shardwise.backend.dtypes import is_inexact
from shardwise.errors import ShapeError
from shardwise.layout import normalize_axis
from shardwise.ops.composing import NoRule, ask_numpy, at, composes, lengths_with, read, tensors
from shardwise.ops.elementwise.ufuncs import astype


@composes(np.sinc)
def sinc(x: Any) -> Any:
    angle = astype(x, x.dtype if is_inexact(x.dtype) else float) * np.pi
    is_zero = angle == 0
    return np.where(is_zero, angle.dtype.type(1), np.sin(angle) / (angle + is_zero))


@composes(np.i0)
def i0(x: Any) -> Any:
    dtype = ask_numpy(np.i0, np.zeros(1, x.dtype)).dtype
    if dtype.itemsize > 8:
        raise NoRule
    return astype(importlib.import_module("scipy.special").i0(astype(x, float)), dtype)


@composes(np.real_if_close)
def real_if_close(a: Any, tol: float = 100) -> Any:
    if a.dtype.kind != "c":
        return a.copy()
    bound = np.finfo(a.dtype).eps * tol if tol > 1 else tol
    return (a.real if read((abs(a.imag) < bound).all(), "real_if_close") else a).copy()


@composes(np.array_equiv)
def array_equiv(a1: Any, a2: Any) -> bool:
    a, b = tensors(a1, a2)
    fit = all(1 in pair or pair[0] == pair[1] for pair in zip(a.shape[::-1], b.shape[::-1], strict=False))
    return fit and bool(read((a == b).all(), "array_equiv"))


@composes(np.cross)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    a, b = tensors(a, b)
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    if any(x.shape[normalize_axis(along, x.ndim)] != 3 for x, along in ((a, axisa), (b, axisb))):
        raise NoRule
    u, v = np.unstack(a, axis=axisa), np.unstack(b, axis=axisb)
    return np.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axisc)


@composes(np.linalg.cross)
def _strict_cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    a, b = tensors(x1, x2)
    if any(x.shape[normalize_axis(axis, x.ndim)] != 3 for x in (a, b)):
        raise ShapeError(f"cross takes vectors of 3 elements, but the shapes are {a.shape} and {b.shape}")
    return cross(a, b, axis=axis)


def _bit_places(a: Any, axis: Any, bitorder: str) -> tuple[Any, int, np.ndarray]:
    """The tensor, its axis, and the places of a byte's bits on a new axis after that."""
    a, axis = (a.ravel(), axis or 0) if axis is None or not a.ndim else (a, axis)
    axis = normalize_axis(axis, a.ndim)
    places = np.arange(8, dtype=np.uint8)[:: 1 if bitorder[0] == "l" else -1]
    return a, axis, places.reshape(8, *[1] * (a.ndim - axis - 1))


@composes(np.packbits)
def packbits(a: Any, /, axis: Any = None, bitorder: str = "big") -> Any:
    ask_numpy(np.packbits, np.empty(0, a.dtype), bitorder=bitorder)
    a, axis, places = _bit_places(a, axis, bitorder)
    bits: Any = np.pad(a != 0, [(0, -length % 8 * (index == axis)) for index, length in enumerate(a.shape)])
    bits = bits.reshape(lengths_with(a.shape, axis, bits.shape[axis] // 8, 8))
    return (astype(bits, np.uint8) << places).sum(axis + 1, np.uint8)


@composes(np.unpackbits)
def unpackbits(a: Any, /, axis: Any = None, count: Any = None, bitorder: str = "big") -> Any:
    ask_numpy(np.unpackbits, np.empty(0, a.dtype), bitorder=bitorder)
    a, axis, places = _bit_places(a, axis, bitorder)
    length = 8 * a.shape[axis]
    bits = ((np.expand_dims(a, axis + 1) >> places) & 1).reshape(lengths_with(a.shape, axis, length))
    if count is None:
        return bits
    if count < -length:
        raise ShapeError(f"unpackbits cannot drop {-count} of {length} bits")
    missing = [(0, max(count - length, 0) * (index == axis)) for index in range(a.ndim)]
    return np.pad(bits[at(axis, slice(count))], missing)
