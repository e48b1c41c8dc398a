"""Elementary functions on float32 vectors. The polynomials are minimax fits of the relative error."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.kernels.cpu.jit import inlined
from shardwise.kernels.cpu.simd import (
    WIDTH,
    fma,
    larger,
    largest_of,
    load,
    low_bits_as_exponent,
    magnitude,
    singles,
    where,
)

_LOG2_E = 1 / math.log(2)
# ln 2 in two parts, of which the first has so few bits that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to an integer, and leaves that in the low bits with a float32 exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
# Subnormal results are flushed to zero: some processors take a hundred times as long over them.
_UNDERFLOW = -87.3365


@inlined
def decay(x: Any) -> Any:
    """exp(x), for x that is not positive."""
    biased = x * _LOG2_E + _ROUNDER
    twos = biased - _ROUNDER
    r = x - twos * _LN2_HIGH - twos * _LN2_LOW
    series = 0.499999934 + r * (0.166665205 + r * (0.0416683899 + r * (0.00836873621 + r * 0.00138145581)))
    return where(x < _UNDERFLOW, 0, (1 + r * (1 + r * series)) * low_bits_as_exponent(biased))


@inlined
def logistic(x: Any) -> tuple[Any, Any]:
    """sigmoid(x) and sigmoid(-x)."""
    small = decay(0 - magnitude(x))
    high = 1 / (1 + small)
    low = small * high
    return where(x < 0, low, high), where(x < 0, high, low)


@inlined
def normal(x: Any) -> tuple[Any, Any]:
    """The normal distribution function, and exp(-x**2 / 2)."""
    size = magnitude(x)
    size = where(size > 14, 14, size)
    half = size * -0.5
    exponent = half * size
    bell = decay(exponent)
    # The exponent's rounding error would otherwise be magnified by its size.
    bell += bell * fma(half, size, 0 - exponent)
    t = 3 / (3 + size)
    series = -0.0566606912 + t * (0.223882266 + t * (-0.275716917 + t * (0.131800285 - t * 0.0232282417)))
    series = 0.13295244 + t * (0.133619084 + t * (0.112088229 + t * (0.121263565 + t * series)))
    tail = series * t * bell
    return where(x < 0, tail, 1 - tail), bell


@inlined
def row_peak(row: Any) -> Any:
    """The largest element that is not NaN."""
    even = odd = singles(-np.inf)
    for at in range(0, len(row), WIDTH):
        # Two running maxima, so that neither waits for the step before.
        even, odd = odd, larger(even, load(row, at, -np.inf))
    return largest_of(larger(even, odd))
