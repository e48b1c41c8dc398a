"""Layer norm and RMS norm, a row at a time, so that memory is read once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import compiled, inlined
from shardwise.kernels.cpu.operands import are_single, flat, matrix
from shardwise.kernels.cpu.simd import WIDTH, doubles, load, prefetch, singles, store, sum_of


@inlined
def _standardized(values: Any, mean: float, rstd: float) -> Any:
    """In float32, unless the row's deviation is near an end of its range."""
    if 1e-30 < rstd < 1e30:
        return (values - mean) * rstd
    return singles((doubles(values) - mean) * rstd)


@compiled
def _normalize(
    out: Array, means: Array, rstds: Array, xs: Array, weight: Array, bias: Array, eps: float
) -> None:
    width = xs.shape[1]
    for index in range(len(xs)):
        row, result, mean = xs[index], out[index], 0.0
        if means is not None:
            total = doubles(0)
            for at in range(0, width, WIDTH):
                total += load(row, at, 0)
            means[index] = sum_of(total) / width
            # As rounded, so that the fill past a row's end cancels exactly.
            mean = means[index]
        squares = doubles(0)
        for at in range(0, width, WIDTH):
            prefetch(row, width + at)
            prefetch(result, at)
            centered = doubles(load(row, at, mean)) - mean
            squares += centered * centered
        rstds[index] = rstd = 1 / math.sqrt(sum_of(squares) / width + eps)
        for at in range(0, width, WIDTH):
            y = _standardized(load(row, at, 0), mean, rstd)
            if weight is not None:
                y *= load(weight, at, 0)
            if bias is not None:
                y += load(bias, at, 0)
            store(result, at, y)


@compiled
def _normalize_gradient(
    dxs: Array, dweight: Array, dbias: Array, xs: Array, gs: Array, weight: Array, means: Array, rstds: Array
) -> None:
    width = xs.shape[1]
    for index in range(len(xs)):
        row, g_row, dx, rstd = xs[index], gs[index], dxs[index], rstds[index]
        mean = 0.0 if means is None else means[index]
        total = along = doubles(0)
        for at in range(0, width, WIDTH):
            normal, g = _standardized(load(row, at, mean), mean, rstd), load(g_row, at, 0)
            prefetch(dx, at)
            store(dweight, at, load(dweight, at, 0) + g * normal)
            store(dbias, at, load(dbias, at, 0) + g)
            if weight is not None:
                g *= load(weight, at, 0)
            total += g
            along += g * normal
        shift = 0.0 if means is None else sum_of(total) / width
        tilt = sum_of(along) / width
        for at in range(0, width, WIDTH):
            normal, g = _standardized(load(row, at, 0), mean, rstd), load(g_row, at, 0)
            if weight is not None:
                g *= load(weight, at, 0)
            prefetch(row, width + at)
            prefetch(g_row, width + at)
            store(dx, at, (g - normal * tilt - shift) * rstd)


def normalize(
    x: Array, weight: Array, bias: Array, *, axis: int, eps: float, centered: bool, dtype: np.dtype
) -> Any:
    if not are_single(x, weight, bias):
        return NotImplemented
    out, rstd = buffers.empty(x.shape, dtype), buffers.empty(x.shape[:axis], np.float32)
    mean = buffers.empty_like(rstd) if centered else None
    _normalize(matrix(out, axis), flat(mean), flat(rstd), matrix(x, axis), flat(weight), flat(bias), eps)
    return out, mean, rstd


def normalize_gradient(x: Array, g: Array, weight: Array, mean: Array, rstd: Array, *, axis: int) -> Any:
    if not are_single(x, g, weight, rstd):
        return NotImplemented
    dx, rows = buffers.empty_like(x), matrix(x, axis)
    dweight, dbias = np.zeros(rows.shape[1], np.float32), np.zeros(rows.shape[1], np.float32)
    _normalize_gradient(
        matrix(dx, axis), dweight, dbias, rows, matrix(g, axis), flat(weight), flat(mean), flat(rstd)
    )
    return dx, dweight, dbias
