"""Optimizer updates in one pass over memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.dtypes import bfloat16
from shardwise.kernels.cpu.jit import compiled
from shardwise.kernels.cpu.operands import flat
from shardwise.kernels.cpu.simd import WIDTH, doubles, load, store, sum_of


@compiled
def _descend(param: Any, grad: Any, numbers: Any) -> None:
    lr, weight_decay = numbers[0], numbers[1]
    for i in range(len(param)):
        param[i] -= lr * (grad[i] + weight_decay * param[i])


@compiled
def _descend_with_momentum(param: Any, grad: Any, velocity: Any, numbers: Any) -> None:
    lr, weight_decay, momentum = numbers[0], numbers[1], numbers[2]
    gradient_share, velocity_share = numbers[3], numbers[4]
    for i in range(len(param)):
        direction = grad[i] + weight_decay * param[i]
        speed = momentum * velocity[i] + direction
        velocity[i] = speed
        param[i] -= lr * (gradient_share * direction + velocity_share * speed)


def sgd(param: np.ndarray, grad: np.ndarray, numbers: np.ndarray, velocity: np.ndarray | None = None) -> Any:
    if param.dtype.char not in "fd":
        return NotImplemented
    if velocity is None:
        return _descend(*map(flat, (param, grad)), numbers)
    return _descend_with_momentum(*map(flat, (param, grad, velocity)), numbers)


@compiled
def _adamw(param: Any, grad: Any, mean: Any, square: Any, numbers: Any) -> None:
    decay, mean_rate, square_rate = numbers[0], numbers[1], numbers[2]
    step_size, root_scale, eps = numbers[3], numbers[4], numbers[5]
    for i in range(len(param)):
        g = grad[i]
        first = mean[i] + mean_rate * (g - mean[i])
        second = square[i] + square_rate * (g * g - square[i])
        mean[i], square[i] = first, second
        param[i] = param[i] * decay - step_size * first / (np.sqrt(second) * root_scale + eps)


def adamw(
    param: np.ndarray, grad: np.ndarray, numbers: np.ndarray, mean: np.ndarray, square: np.ndarray
) -> Any:
    if param.dtype.char not in "fd":
        return NotImplemented
    return _adamw(*map(flat, (param, grad, mean, square)), numbers)


@compiled
def _join(remainder: Any, param: Any) -> None:
    for at in range(0, len(param), WIDTH):
        store(remainder, at, load(remainder, at, 0) + load(param, at, 0))


@compiled
def _split(remainder: Any, param: Any) -> None:
    for at in range(0, len(param), WIDTH):
        exact = load(remainder, at, 0)
        store(param, at, exact)
        store(remainder, at, exact - load(param, at, 0))


def update(
    param: np.ndarray,
    grad: np.ndarray,
    numbers: np.ndarray,
    remainder: Any,
    *state: Any,
    rule: Callable[..., None],
) -> Any:
    if param.dtype != bfloat16:
        return NotImplemented
    _join(*map(flat, (remainder, param)))
    rule(remainder, buffers.contiguous(grad, numbers.dtype), numbers, *state)
    return _split(*map(flat, (remainder, param)))


@compiled
def _sum_of_squares(x: Any) -> float:
    total = doubles(0)
    for at in range(0, len(x), WIDTH):
        values = doubles(load(x, at, 0))
        total += values * values
    return sum_of(total)


def sum_of_squares(x: np.ndarray) -> Any:
    if x.dtype.char not in "fd" and x.dtype != bfloat16:
        return NotImplemented
    return np.asarray(_sum_of_squares(flat(x)))
