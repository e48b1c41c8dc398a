"""Evenly spaced numbers between ends that are tensors."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError
from shardwise.ops.composing import NoRule, ask_numpy, composes, refuse, tensors
from shardwise.ops.creation import arange
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.runtime.moves import reduced


def _ends(function: Any, start: Any, stop: Any, num: int) -> list[Any]:
    """Broadcast together, in the dtype that `function` computes in."""
    ends = tensors(start, stop)
    samples = [
        x if type(x) in (int, float, complex) else np.ones(1, y.dtype)
        for x, y in zip((start, stop), ends, strict=True)
    ]
    dtype = ask_numpy(function, *samples, min(operator.index(num), 1)).dtype
    return list(np.broadcast_arrays(*(reduced(astype(x, dtype), function.__name__) for x in ends)))


def _turns(like: Any, num: int) -> Any:
    return arange(num, like.mesh, device=like.device).reshape(num, *[1] * like.ndim)


def _finished(values: Any, dtype: Any, axis: int) -> Any:
    return np.moveaxis(values if dtype is None else values.astype(dtype), 0, axis)


@composes(np.linspace)
def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None,
    axis: int = 0, *, device: Any = None,
) -> Any:  # fmt: skip
    start, stop = _ends(np.linspace, start, stop, num)
    steps, turns = num - bool(endpoint), _turns(start, num)
    step = (stop - start) / max(steps, 1)
    values = astype(turns, step.dtype) * step + start
    if endpoint and num > 1:
        values = np.where(turns == steps, stop, values)
    if dtype is not None and np.issubdtype(dtype, np.integer):
        values = np.floor(values)
    values = _finished(values, dtype, axis)
    return (values, step if steps > 0 else np.nan) if retstep else values


@composes(np.logspace)
def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None,
    axis: int = 0,
) -> Any:  # fmt: skip
    if np.ndim(base):
        raise NoRule
    return _finished(np.power(base, linspace(start, stop, num, endpoint)), dtype, axis)


@composes(np.geomspace)
def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Any:
    start, stop = _ends(np.geomspace, start, stop, num)
    if dtype is not None:
        start, stop = (astype(x, np.result_type(x, dtype)) for x in (start, stop))
    refuse((start == 0) | (stop == 0), ArgumentError, "a geometric sequence cannot start or stop at 0")
    sign, turns = np.sign(start), _turns(start, num)
    values = sign * 10.0 ** linspace(np.log10(start / sign), np.log10(stop / sign), num, endpoint)
    # The ends are exact, whatever the logarithms lose.
    values = np.where(turns == 0, start, np.where(turns == num - 1, stop, values) if endpoint else values)
    return _finished(values, dtype, axis)
