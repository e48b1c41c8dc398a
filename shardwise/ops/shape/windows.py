"""Sliding windows and convolutions. A rank fetches only the elements by which its windows overhang."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.comm.plan import Transfer
from shardwise.errors import ShapeError
from shardwise.layout import Shape, TensorSpec, normalize_axis, overlap, parts, resized
from shardwise.ops.composing import NoRule, composes, needed_whole, tensors
from shardwise.ops.elementwise.ufuncs import add_n, astype
from shardwise.ops.shape.slicing import fetching
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.cost import STRIDED_VIEW
from shardwise.runtime.dispatch import declare
from shardwise.runtime.op import like_first


def _with_overhang(x: TensorSpec, axis: int, width: int) -> dict[int, Transfer]:
    cuts: list[Any] = [parts(length, x.attr.part_count(a)) for a, length in enumerate(x.shape)]
    starts = parts(x.shape[axis] - width + 1, len(cuts[axis]))
    cuts[axis] = [range(part.start, part.stop + width - 1) if part else part for part in starts]
    return {0: fetching(x, cuts)}


def _windows_signature(x: Shape, *, axis: int, width: int) -> Signature:
    axes, shape = tuple(range(len(x))), (*resized(x, axis, x[axis] - width + 1), width)
    return Signature((axes,), ((*axes, None),), (shape,), linear=((0,),), only_moves=True, relocates=False)


def _windows_gradient(g: Any, _: Any, x: TensorSpec, axis: int, width: int) -> tuple[Any]:
    def shifted(offset: int) -> Any:
        widths = [(offset, width - 1 - offset) if a == axis else (0, 0) for a in range(x.ndim)]
        return np.pad(g[..., offset], widths)

    return (add_n(list(map(shifted, range(width)))) if width else None,)


@declare(
    "windows", _windows_signature, dtype=like_first, gradient=_windows_gradient, cost=STRIDED_VIEW,
    exchange=lambda inputs, _, axis, width: _with_overhang(inputs[0], axis, width),
)  # fmt: skip
def _windows(x: Array, *, axis: int, width: int, site: Site) -> Array:
    xp = array_module(x)
    if not all(site.shape):
        return xp.zeros(site.shape, x.dtype)
    return xp.lib.stride_tricks.as_strided(x, site.shape, (*x.strides, x.strides[axis]))


@composes(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False) -> Any:
    widths = [*map(operator.index, np.ravel(window_shape))]
    axes = range(x.ndim) if axis is None else [normalize_axis(a, x.ndim) for a in np.ravel(axis)]
    if len(widths) != len(axes):
        raise ShapeError(f"sliding_window_view needs one width for each of the axes {list(axes)}: {widths}")
    for along, width in zip(axes, widths, strict=True):
        if not 0 <= width <= x.shape[along]:
            raise ShapeError(f"a window of width {width} does not fit an axis of length {x.shape[along]}")
        x = _windows(x, axis=along, width=width)
    return x


def _lags_signature(x: Shape, g: Shape) -> Signature:
    return Signature(((0,), (0,)), ((None,),), ((x[0] - g[0] + 1,),), relocates=False)


@declare(
    "lagged_products", _lags_signature,
    exchange=lambda inputs, outputs: _with_overhang(inputs[0], 0, outputs[0].shape[0]),
)  # fmt: skip
def _lagged_products(x: Array, g: Array, *, site: Site) -> Array:
    """For each lag k, the sum of x[i + k] * g[i]."""
    xp = array_module(x)
    return xp.convolve(x, g[::-1], "valid") if g.size else xp.zeros(site.shape, x.dtype)


def _convolve_signature(x: Shape, taps: Shape, *, start: int, length: int) -> Signature:
    return Signature(((0,), (None,)), ((0,),), ((length,),), relocates=False)


def _reached(part: range, start: int, x: TensorSpec, taps: TensorSpec) -> range:
    """The elements that a part of the result is computed from."""
    reach = range(start + part.start - taps.size + 1, start + part.stop)
    return overlap(reach, range(x.size)) if part else range(0)


def _convolve_exchange(inputs: Any, _: Any, *, start: int, length: int) -> dict[int, Transfer]:
    cuts = parts(length, inputs[0].attr.part_count(0))
    return {0: fetching(inputs[0], [[_reached(part, start, *inputs) for part in cuts]])}


def _convolve_gradient(g: Any, _: Any, x: Any, taps: Any, start: int, length: int) -> tuple[Any, Any]:
    g, before = astype(g, x.dtype), len(taps) - 1 - start
    return (
        lambda: _convolve(g, np.flip(taps), start=before, length=len(x)),
        lambda: np.flip(_lagged_products(np.pad(x, (before, start + length - len(x))), g)),
    )


@declare(
    "convolve", _convolve_signature, exchange=_convolve_exchange, gradient=_convolve_gradient, saves=(0, 1)
)
def _convolve(x: Array, taps: Array, *, start: int, length: int, site: Site) -> Array:
    """`length` elements of the full convolution, from `start` on."""
    xp, (part,) = array_module(x), site.box
    if not part:
        return xp.zeros(0, x.dtype)
    if len(x) == len(part) + len(taps) - 1:
        return xp.convolve(x, taps, "valid")
    first = start + part.start - _reached(part, start, *site.inputs).start
    return xp.convolve(x, taps, "full")[first : first + len(part)]


def _convolved(name: str, a: Any, v: Any, mode: Any, late: bool = False) -> Any:
    """`late` moves the centre of an even filter one place on."""
    if mode not in ("valid", "same", "full"):
        raise NoRule
    if a.ndim != 1 or v.ndim != 1 or not (a.size and v.size):
        raise ShapeError(
            f"{name} takes two vectors with elements, but the shapes are {a.shape} and {v.shape}"
        )
    long, short = (astype(x, np.result_type(a, v)) for x in ((a, v) if a.size >= v.size else (v, a)))
    needed_whole(name, short)
    reach = len(short) - 1
    start, extra = {"valid": (reach, -reach), "same": ((reach + late) // 2, 0), "full": (0, reach)}[mode]
    return _convolve(long, short, start=start, length=len(long) + extra)


@composes(np.convolve)
def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    a, v = (np.atleast_1d(x) for x in tensors(a, v))
    return _convolved("convolve", a, v, mode)


@composes(np.correlate)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    a, v = tensors(a, v)
    return _convolved("correlate", a, np.flip(v).conj(), mode, late=v.size > a.size)
