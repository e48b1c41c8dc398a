"""NumPy's elementwise functions that are not ufuncs: choosing, rounding and comparing."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module, device_of
from shardwise.backend.dtypes import is_inexact
from shardwise.errors import ArgumentError
from shardwise.kernels.cuda.promotion import clip_on_gpu
from shardwise.ops.creation import zeros_for
from shardwise.ops.elementwise.gradients import masked
from shardwise.ops.elementwise.in_place import write
from shardwise.ops.elementwise.ufuncs import elementwise, probed
from shardwise.runtime.dispatch import Function
from shardwise.runtime.operands import lift
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor


def _local(name: str, linear: tuple[tuple[int, ...], ...] = (), **options: Any) -> Function:
    """The op that applies the array module's function `name` to the blocks."""

    def kernel(*blocks: Any, **attrs: Any) -> Array:
        module = next((xp for xp in map(array_module, blocks) if xp is not np), np)
        return getattr(module, name)(*blocks, **attrs)

    return Function(name, elementwise(linear=linear), kernel, dtype=probed(kernel), **options)


def _where_gradient(g: DistTensor, _: Any, condition: Any, *__: Any) -> tuple[Any, ...]:
    return None, lambda: masked(g, condition), lambda: masked(g, np.logical_not(condition))


_where = _local("where", ((1, 2),), saves=(0,), gradient=_where_gradient)


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return np.nonzero(condition)
    if x is None or y is None:
        raise ArgumentError("where takes both of x and y, or neither")
    return _where(condition, x, y)


def _is(out: DistTensor, bound: Any) -> DistTensor:
    return out == (np.nan if bound is None else bound)


def _clip_gradient(g: DistTensor, out: DistTensor, x: Any, low: Any, high: Any) -> tuple[Any, ...]:
    """At a bound, the gradient goes to x."""
    return (
        lambda: masked(g, out == x),
        lambda: masked(g, (out != x) & _is(out, low)),
        lambda: masked(g, (out != x) & ~_is(out, low)),
    )


def _clip_kernel(*blocks: Any) -> Array:
    return clip_on_gpu(*blocks) if "cuda" in map(device_of, blocks) else np.clip(*blocks)


_clip = Function("clip", elementwise(), _clip_kernel, dtype=probed(_clip_kernel), gradient=_clip_gradient)


@implements(np.clip)
def _clip_function(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ArgumentError("clip takes a_min and a_max, or min and max, but not both")
    return _clip(a, a_min if min is None else min, a_max if max is None else max)


_round = _local("round", saves=(), gradient=lambda g, _, x, decimals: (zeros_for(x),))


@implements(np.round, np.around)
def _round_function(a: DistTensor, decimals: int = 0) -> DistTensor:
    return _round(a, decimals=decimals)


_nan_to_num = _local("nan_to_num", saves=(0,), gradient=lambda g, _, x, **__: (masked(g, np.isfinite(x)),))


@implements(np.nan_to_num)
def _nan_to_num_function(
    x: DistTensor, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if any(np.ndim(value) for value in (nan, posinf, neginf)):
        return NotImplemented
    result = _nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)
    return result if copy else write(x, result, "nan_to_num")


_real = _local("real", ((0,),), saves=(), gradient=lambda g, _, x: (g.astype(x.dtype),))
_imag = _local("imag", ((0,),), saves=(), gradient=lambda g, *_: (g * -1j,))


@implements(np.real)
def _real_function(val: DistTensor) -> DistTensor:
    return _real(val) if val.dtype.kind == "c" else val.copy()


@implements(np.imag)
def _imag_function(val: DistTensor) -> DistTensor:
    return _imag(val) if val.dtype.kind == "c" else zeros_for(val)


@implements(np.angle)
def _angle(z: DistTensor, deg: bool = False) -> DistTensor:
    angle: Any = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return angle * (180 / np.pi) if deg else angle


@implements(np.isposinf)
def _isposinf(x: DistTensor) -> DistTensor:
    return x == np.inf


@implements(np.isneginf)
def _isneginf(x: DistTensor) -> DistTensor:
    return x == -np.inf


@implements(np.isreal)
def _isreal(x: DistTensor) -> DistTensor:
    return x.imag == 0


@implements(np.iscomplex)
def _iscomplex(x: DistTensor) -> DistTensor:
    return x.imag != 0


@implements(np.fix)
def _fix(x: DistTensor) -> Any:
    return np.trunc(x)


_isclose = _local("isclose")


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> DistTensor:
    return _isclose(a, b, rtol, atol, equal_nan=bool(equal_nan))


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    if np.shape(a1) != np.shape(a2):
        return False
    x, y = lift((a1, a2))
    same = x == y
    if equal_nan and is_inexact(np.result_type(x, y)):
        same = same | (np.isnan(x) & np.isnan(y))
    return bool(same.all())
