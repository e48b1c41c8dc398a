"""Derivatives and integrals of samples, from shifted slices."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.dtypes import is_inexact
from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.layout import normalize_axes, normalize_axis
from shardwise.ops.composing import at, composes, needs_gradient, read, tensors
from shardwise.ops.elementwise.ufuncs import astype, require_cast
from shardwise.runtime.tensor import DistTensor


def _inexact(x: Any) -> Any:
    return x if is_inexact(x.dtype) else astype(x, float)


def _gaps(f: Any, spacing: Any) -> Any:
    """Along the first axis of `f`: a number if they are even, else one for each pair of neighbours."""
    if not np.ndim(spacing):
        return spacing
    places = _inexact(tensors(f, spacing)[1])
    if places.shape != f.shape[:1]:
        raise ShapeError(
            f"gradient: coordinates of shape {places.shape} do not fit an axis of length {len(f)}"
        )
    gaps = np.diff(places)
    if not needs_gradient(gaps) and read((gaps == gaps[0]).all(), "gradient"):
        return gaps[0]
    return gaps.reshape(-1, *[1] * (f.ndim - 1))


def _derivative(f: Any, spacing: Any, edge_order: int) -> Any:
    """Along the first axis."""
    if len(f) <= edge_order:
        raise ShapeError(f"gradient needs {edge_order + 1} elements along an axis, but one has {len(f)}")
    gaps = _gaps(f, spacing)
    if np.ndim(gaps):
        a, b = gaps[:-1], gaps[1:]
        inner = -b / (a * (a + b)) * f[:-2] + (b - a) / (a * b) * f[1:-1] + a / (b * (a + b)) * f[2:]
    else:
        inner = (f[2:] - f[:-2]) / (2.0 * gaps)

    def at_end(end: int, inward: int) -> Any:
        def gap(count: int) -> Any:
            return gaps[end + count * inward] if np.ndim(gaps) else gaps

        def slope(count: int) -> Any:
            return (f[end + (count + 1) * inward] - f[end + count * inward]) * inward / gap(count)

        first = slope(0)
        return (first if edge_order == 1 else first + (first - slope(1)) * (gap(0) / (gap(0) + gap(1))))[None]

    return np.concatenate([at_end(0, 1), inner, at_end(-1, -1)], dtype=f.dtype, casting="unsafe")


@composes(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = tensors(f, *varargs)[0]
    axes, spacings = normalize_axes(axis, f.ndim), varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes) or f.dtype == bool:
        raise DTypeError(f"gradient takes numbers, and one spacing or one for each of the axes {axes}")
    if edge_order not in (1, 2):
        raise ArgumentError(f"gradient: edge_order is 1 or 2, not {edge_order}")
    f = _inexact(f)
    results = tuple(
        _derivative(f.swapaxes(0, along), spacing, edge_order).swapaxes(0, along)
        for along, spacing in zip(axes, spacings, strict=True)
    )
    return results[0] if len(results) == 1 else results


@composes(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y, places = tensors(y, dx if x is None else x)
    along = normalize_axis(axis, y.ndim)
    if x is not None and places.ndim == 1:
        dx = np.diff(places).reshape(max(len(places) - 1, 0), *[1] * (y.ndim - along - 1))
    elif x is not None:
        dx = np.diff(places, axis=axis)
    return (dx * (y[at(along, slice(1, None))] + y[at(along, slice(-1))]) / 2.0).sum(axis)


@composes(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    before, x, after = (
        y.ravel() for y in tensors(*(() if y is None else y for y in (to_begin, ary, to_end)))
    )
    for given, end in ((to_begin, before), (to_end, after)):
        if given is not None:
            require_cast(end.dtype, x.dtype, "same_kind", "ediff1d")
    steps = x[1:] - x[:-1] if x.dtype == bool else np.diff(x)
    if not before.size + after.size:
        return steps
    return np.concatenate([astype(before, x.dtype), steps, astype(after, x.dtype)])


@composes(np.unwrap)
def unwrap(p: DistTensor, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    axis, dtype = normalize_axis(axis, p.ndim), np.result_type(p, period)
    steps, half = np.diff(p, axis=axis), period // 2 if dtype.kind in "iu" else period / 2
    shortest = (steps + half) % period - half
    if 2 * half == period:
        # A step of half a period keeps its direction.
        shortest = np.where((shortest == -half) & (steps > 0), half, shortest)
    turns = np.where(abs(steps) < (period / 2 if discont is None else discont), 0, shortest - steps)
    first = [(int(index == axis and p.size > 0), 0) for index in range(p.ndim)]
    return astype(p + np.pad(turns.cumsum(axis), first), dtype) if p.size else astype(p, dtype).copy()
