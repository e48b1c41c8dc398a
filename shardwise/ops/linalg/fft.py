"""np.fft. A transform over several axes takes them one at a time, starting with those that are whole."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.errors import ArgumentError, ShapeError
from shardwise.layout import Shape, normalize_axes, normalize_axis, resized
from shardwise.ops.whole_axes import never_silently_gathered
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import Function
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor

_OPPOSITE_NORM = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _transform(name: str, transpose: Callable[..., DistTensor]) -> Function:
    """`transpose(g, **attrs)` applies the transposed matrix; the input's own length is restored here."""

    def signature(x: Shape, *, n: int, axis: int, norm: str | None) -> Signature:
        length = n // 2 + 1 if name == "rfft" else n
        return Signature.along([x], [axis], resized(x, axis, length), linear=((0,),))

    def kernel(x: Array, *, site: Site, **attrs: Any) -> Array:
        dtype = site.outputs[0].dtype
        if not x.size:
            return array_module(x).zeros(site.shape, dtype)
        if isinstance(x, np.ndarray):
            attrs["out"] = buffers.empty(site.shape, dtype)
        return getattr(array_module(x).fft, name)(x, **attrs).astype(dtype, copy=False)

    def gradient(g: DistTensor, _: Any, x: Any, **attrs: Any) -> tuple[DistTensor]:
        return (_with_length(transpose(g, **attrs), attrs["axis"], x.shape[attrs["axis"]]),)

    def dtype(x: Array, **_: Any) -> np.dtype:
        return getattr(np.fft, name)(np.ones(2, x.dtype)).dtype

    return Function(name, signature, kernel, gradient=gradient, saves=(), dtype=dtype)


def _with_length(x: DistTensor, axis: int, length: int) -> Any:
    """Cut, or padded with zeros."""
    if x.shape[axis] < length:
        return np.pad(x, [(0, length - x.shape[axis] if a == axis else 0) for a in range(x.ndim)])
    return x if x.shape[axis] == length else x[(*[slice(None)] * axis, slice(length))]


def _irfft_transposed(g: DistTensor, *, n: int, axis: int, norm: str | None) -> DistTensor:
    half = _rfft(g, n=n, axis=axis, norm=_OPPOSITE_NORM[norm]).conj()
    # Every frequency but the lowest and, for even n, the highest stands for two.
    counts = np.where(2 * np.arange(n // 2 + 1) % n, 2, 1).astype(g.dtype)
    return half * counts.reshape(-1, *[1] * (g.ndim - axis - 1))


_fft: Function = _transform("fft", lambda g, **attrs: _fft(g, **attrs))
_ifft: Function = _transform("ifft", lambda g, **attrs: _ifft(g, **attrs))
_rfft = _transform("rfft", _fft)
_irfft = _transform("irfft", _irfft_transposed)


def _one_axis(op: Function, a: DistTensor, n: Any = None, axis: int = -1, norm: Any = None) -> DistTensor:
    axis = normalize_axis(axis, a.ndim)
    if n is None:
        n = 2 * (a.shape[axis] - 1) if op is _irfft else a.shape[axis]
    if (n := operator.index(n)) < 1:
        raise ShapeError(f"{op.name}: a transform needs at least one point, but would have {n}")
    _opposite(norm)
    return never_silently_gathered(op, op.name, a, n=n, axis=axis, norm=norm)


def _opposite(norm: Any) -> str:
    if norm not in _OPPOSITE_NORM:
        raise ArgumentError(f"norm is 'backward', 'ortho' or 'forward', not {norm!r}")
    return _OPPOSITE_NORM[norm]


def _many_axes(op: Function, a: DistTensor, s: Any = None, axes: Any = None, norm: Any = None) -> DistTensor:
    if axes is None:
        axes = range(a.ndim) if s is None else range(-len(s), 0)
    if s is not None and len(s) != len(axes):
        raise ShapeError(f"{op.name}n: {len(s)} lengths were given for {len(axes)} axes")
    axes = [normalize_axis(axis, a.ndim) for axis in axes]
    lengths = [None] * len(axes) if s is None else s
    steps = [(a.shape[axis] if n == -1 else n, axis) for n, axis in zip(lengths, axes, strict=True)]
    if op is _rfft:
        return _complex_steps(_fft, _one_axis(op, a, *steps[-1], norm), steps[:-1], norm)
    if op is _irfft:
        return _one_axis(op, _complex_steps(_ifft, a, steps[-2::-1], norm), *steps[-1], norm)
    return _complex_steps(op, a, steps, norm) if steps else a.copy()


def _complex_steps(op: Function, a: DistTensor, steps: list[tuple[Any, int]], norm: Any) -> DistTensor:
    steps = steps[::-1]
    while steps:
        step = min(steps, key=lambda step, attr=a.dist_attr: attr.part_count(step[1]) > 1)  # type: ignore[misc]
        steps.remove(step)
        a = _one_axis(op, a, *step, norm)
    return a


def _two_axes(
    op: Function, a: DistTensor, s: Any = None, axes: Any = (-2, -1), norm: Any = None
) -> DistTensor:
    return _many_axes(op, a, s, axes, norm)


for _op in (_fft, _ifft, _rfft, _irfft):
    for _suffix, _handler in {"": _one_axis, "2": _two_axes, "n": _many_axes}.items():
        implements(getattr(np.fft, _op.name + _suffix))(partial(_handler, _op))


@implements(np.fft.hfft)
def hfft(a: DistTensor, n: Any = None, axis: int = -1, norm: Any = None) -> DistTensor:
    return _one_axis(_irfft, a.conj(), n, axis, _opposite(norm))


@implements(np.fft.ihfft)
def ihfft(a: DistTensor, n: Any = None, axis: int = -1, norm: Any = None) -> DistTensor:
    return _one_axis(_rfft, a, n, axis, _opposite(norm)).conj()


def _shifted(sign: int, x: DistTensor, axes: Any = None) -> Any:
    axes = normalize_axes(axes, x.ndim)
    return np.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


implements(np.fft.fftshift)(partial(_shifted, 1))
implements(np.fft.ifftshift)(partial(_shifted, -1))
