"""Activations and softmax, each in one pass over memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import compiled
from shardwise.kernels.cpu.operands import are_single, flat, matrix
from shardwise.kernels.cpu.simd import WIDTH, doubles, load, store, sum_of, where
from shardwise.kernels.cpu.special import decay, logistic, normal, row_peak
from shardwise.kernels.reference.activations import GELU_CUBIC, GELU_LINEAR, NORMAL_PEAK


@compiled
def _exact_gelu(out: Array, xs: Array) -> None:
    for at in range(0, len(out), WIDTH):
        x = load(xs, at, 0)
        store(out, at, x * normal(x)[0])


@compiled
def _exact_gelu_gradient(out: Array, xs: Array, g: Array) -> None:
    for at in range(0, len(out), WIDTH):
        x = load(xs, at, 0)
        gate, bell = normal(x)
        store(out, at, load(g, at, 0) * (gate + x * NORMAL_PEAK * bell))


@compiled
def _tanh_gelu(out: Array, xs: Array) -> None:
    for at in range(0, len(out), WIDTH):
        x = load(xs, at, 0)
        store(out, at, x * logistic(x * (GELU_LINEAR + GELU_CUBIC * x * x))[0])


@compiled
def _tanh_gelu_gradient(out: Array, xs: Array, g: Array) -> None:
    for at in range(0, len(out), WIDTH):
        x = load(xs, at, 0)
        gate, rest = logistic(x * (GELU_LINEAR + GELU_CUBIC * x * x))
        slope = gate * rest * x
        store(out, at, load(g, at, 0) * (gate + GELU_LINEAR * slope + 3 * GELU_CUBIC * slope * x * x))


@compiled
def _sigmoid(out: Array, xs: Array) -> None:
    for at in range(0, len(out), WIDTH):
        store(out, at, logistic(load(xs, at, 0))[0])


@compiled
def _sigmoid_gradient(out: Array, xs: Array, g: Array) -> None:
    for at in range(0, len(out), WIDTH):
        gate, rest = logistic(load(xs, at, 0))
        store(out, at, load(g, at, 0) * gate * rest)


@compiled
def _silu(out: Array, xs: Array) -> None:
    for at in range(0, len(out), WIDTH):
        x = load(xs, at, 0)
        store(out, at, x * logistic(x)[0])


@compiled
def _silu_gradient(out: Array, xs: Array, g: Array) -> None:
    for at in range(0, len(out), WIDTH):
        x = load(xs, at, 0)
        gate, rest = logistic(x)
        store(out, at, load(g, at, 0) * gate * (1 + x * rest))


@compiled
def _relu_gradient(out: Array, results: Array, g: Array) -> None:
    for at in range(0, len(out), WIDTH):
        store(out, at, where(load(results, at, 0) > 0, load(g, at, 0), 0))


@compiled
def _drop(out: Array, xs: Array, keep: Array, scale: float) -> None:
    for at in range(0, len(out), WIDTH):
        store(out, at, where(load(keep, at, 0) > 0, load(xs, at, 0) * scale, 0))


@compiled
def _softmax(out: Array, xs: Array, exps: Array) -> None:
    for index in range(len(out)):
        row, result = xs[index], out[index]
        peak, total = row_peak(row), doubles(0)
        for at in range(0, len(row), WIDTH):
            term = decay(load(row, at, -np.inf) - peak)
            store(exps, at, term)
            total += term
        factor = 1 / sum_of(total)
        for at in range(0, len(row), WIDTH):
            store(result, at, load(exps, at, 0) * factor)


@compiled
def _softmax_gradient(out: Array, results: Array, gs: Array) -> None:
    for index in range(len(out)):
        row, g, total = results[index], gs[index], doubles(0)
        for at in range(0, len(row), WIDTH):
            total += load(row, at, 0) * load(g, at, 0)
        mean = sum_of(total)
        for at in range(0, len(row), WIDTH):
            store(out[index], at, load(row, at, 0) * (load(g, at, 0) - mean))


@compiled
def _log_softmax(out: Array, xs: Array) -> None:
    for index in range(len(out)):
        row = xs[index]
        peak, total = row_peak(row), doubles(0)
        for at in range(0, len(row), WIDTH):
            total += decay(load(row, at, -np.inf) - peak)
        log_total = math.log(sum_of(total))
        for at in range(0, len(row), WIDTH):
            store(out[index], at, load(row, at, 0) - peak - log_total)


@compiled
def _log_softmax_gradient(out: Array, results: Array, gs: Array) -> None:
    for index in range(len(out)):
        row, g, total = results[index], gs[index], doubles(0)
        for at in range(0, len(row), WIDTH):
            total += load(g, at, 0)
        g_sum = sum_of(total)
        for at in range(0, len(row), WIDTH):
            store(out[index], at, load(g, at, 0) - decay(load(row, at, 0)) * g_sum)


def _by_elements(loop: Callable[..., None], *blocks: Array) -> Any:
    if not are_single(*blocks):
        return NotImplemented
    out = buffers.empty_like(blocks[0])
    loop(flat(out), *map(flat, blocks))
    return out


def _by_rows(loop: Callable[..., None], axis: int, blocks: tuple[Array, ...], *spare: Array) -> Any:
    if not are_single(*blocks) or axis not in (-1, blocks[0].ndim - 1):
        return NotImplemented
    out = buffers.empty_like(blocks[0])
    loop(matrix(out), *map(matrix, blocks), *spare)
    return out


def gelu(x: Array, *, approximate: bool) -> Any:
    return _by_elements(_tanh_gelu if approximate else _exact_gelu, x)


def gelu_gradient(x: Array, g: Array, *, approximate: bool) -> Any:
    return _by_elements(_tanh_gelu_gradient if approximate else _exact_gelu_gradient, x, g)


def sigmoid(x: Array) -> Any:
    return _by_elements(_sigmoid, x)


def sigmoid_gradient(x: Array, g: Array) -> Any:
    return _by_elements(_sigmoid_gradient, x, g)


def silu(x: Array) -> Any:
    return _by_elements(_silu, x)


def silu_gradient(x: Array, g: Array) -> Any:
    return _by_elements(_silu_gradient, x, g)


def relu_gradient(out: Array, g: Array) -> Any:
    return _by_elements(_relu_gradient, out, g)


def drop(x: Array, keep: Array, scale: float) -> Any:
    return _by_elements(lambda *arrays: _drop(*arrays, flat(keep), scale), x)


def softmax(x: Array, *, axis: int) -> Any:
    return _by_rows(_softmax, axis, (x,), buffers.empty(x.shape[-1:], np.float32))


def softmax_gradient(out: Array, g: Array, *, axis: int) -> Any:
    return _by_rows(_softmax_gradient, axis, (out, g))


def log_softmax(x: Array, *, axis: int) -> Any:
    return _by_rows(_log_softmax, axis, (x,))


def log_softmax_gradient(out: Array, g: Array, *, axis: int) -> Any:
    return _by_rows(_log_softmax_gradient, axis, (out, g))
