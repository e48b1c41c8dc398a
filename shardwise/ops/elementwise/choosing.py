"""Choosing each element from one of several arrays, bins or pieces."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.ops.composing import (
    NoRule,
    ask_numpy,
    composes,
    needed_whole,
    needs_gradient,
    refuse,
    tensors,
)
from shardwise.ops.elementwise.gradients import masked
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.runtime.dispatch import declare
from shardwise.runtime.tensor import DistTensor


def _promoted(given: Any, converted: Any) -> list[Any]:
    """The tensors in one dtype, to which those that were given as Python's numbers adapt."""
    pairs = zip(given, converted, strict=True)
    dtype = np.result_type(*(x if type(x) in (int, float, complex) else tensor.dtype for x, tensor in pairs))
    return [astype(tensor, dtype) for tensor in converted]


@composes(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    count, given = len(condlist), [*choicelist, default]
    if not count or count != len(choicelist):
        raise ArgumentError(f"select takes as many choices as conditions, not {len(choicelist)} and {count}")
    operands = tensors(*condlist, *given)
    conditions, (*choices, result) = operands[:count], _promoted(given, operands[count:])
    if any(condition.dtype != bool for condition in conditions):
        raise DTypeError(f"select takes conditions of bools, not {[x.dtype.name for x in conditions]}")
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = np.where(condition, choice, result)
    return result


@composes(np.choose)
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    given = list(choices)
    index, *converted = tensors(a, *given)
    ask_numpy(np.choose, np.zeros(1, index.dtype), [0] * len(given), mode=mode)
    index, options, count = astype(index, np.intp), _promoted(given, converted), len(given)
    if mode == "raise":
        refuse((index < 0) | (index >= count), ArgumentError, f"choose: an index is not in range({count})")
    index = index % count if mode == "wrap" else index.clip(0, count - 1)
    result = options[0]
    for number, option in list(enumerate(options))[count > 1 :]:
        result = np.where(index == number, option, result)
    return result


@composes(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    is_one = isinstance(condlist, DistTensor | np.ndarray) and condlist.ndim == np.ndim(x)
    x, *conditions = tensors(x, *([condlist] if is_one or not np.iterable(condlist) else condlist))
    if not x.ndim or any(condition.shape != x.shape for condition in conditions):
        raise NoRule
    conditions = [astype(condition.detach(), bool) for condition in conditions]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~np.stack(conditions).any(0))
    if len(funclist) != len(conditions):
        raise ArgumentError(f"piecewise takes {len(conditions)} functions or one more, not {len(funclist)}")
    result = np.zeros_like(x)
    for condition, piece in zip(conditions, funclist, strict=True):
        if not callable(piece):
            result[condition] = piece
        elif (inside := x[condition].copy()).size:
            result[condition] = piece(inside, *args, **kw)
    return result


@declare("digitize", "...,e->...", whole="e", dtype=lambda *_, **__: np.dtype(np.intp), raises=True)
def _digitize(x: Array, bins: Array, *, right: bool) -> Array:
    xp = array_module(x)
    return xp.asarray(ask_numpy(xp.digitize, x, bins, right), np.intp)


@composes(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    x, bins = tensors(x, bins)
    ask_numpy(np.digitize, np.empty(0, x.dtype), np.zeros((1,) * bins.ndim, bins.dtype))
    needed_whole("digitize", bins)
    return _digitize(x, bins, right=bool(right))


def _interp_gradient(g: Any, _: Any, x: Any, knots: Any, values: Any) -> tuple[Any, ...]:
    count, inside = len(knots), (x >= knots[0]) & (x < knots[-1])
    below = (_digitize(x, knots, right=False) - 1).clip(0)
    width = np.append(np.diff(knots), 1)[below]
    share = masked((x - knots[below]) / width, inside)
    for_x = masked(g * np.append(np.diff(values), 0)[below] / width, inside)

    def to_knots(weights: Any) -> Any:
        lower, upper = (np.bincount(below.ravel(), (weights * w).ravel(), count) for w in (1 - share, share))
        return lower + np.roll(upper, 1)

    return for_x, lambda: -to_knots(for_x), lambda: to_knots(g)


@declare("interp", "...,k,k->...", whole="k", gradient=_interp_gradient, saves=(0, 1, 2))
def _interp(x: Array, knots: Array, values: Array) -> Array:
    return array_module(x).interp(x.ravel(), knots, values).reshape(x.shape)


@composes(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    x, knots, values = tensors(x, xp, fp)
    dtype = ask_numpy(np.interp, *(np.zeros(1, y.dtype) for y in (x, knots, values)), period=period).dtype
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ShapeError(
            f"interp takes xp and fp of one length above 0, not {knots.shape} and {values.shape}"
        )
    if dtype.kind == "c" and needs_gradient(x, knots, values):
        raise NoRule
    needed_whole("interp", knots, values)
    x, knots, values = astype(x, float), astype(knots, float), astype(values, dtype)
    if period is not None:
        period = abs(period)
        x, knots = x % period, knots % period
        order = np.argsort(knots)
        knots = np.concatenate([knots[order[-1:]] - period, knots[order], knots[order[:1]] + period])
        return _interp(x, knots, np.pad(values[order], 1, "wrap"))
    result = _interp(x, knots, values)
    if left is not None:
        result = np.where(x < knots[0], astype(tensors(x, left)[1], dtype), result)
    if right is not None:
        result = np.where(x > knots[-1], astype(tensors(x, right)[1], dtype), result)
    return result
