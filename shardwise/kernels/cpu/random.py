"""Dropout draws a mask in every step, so its dozen passes are worth fusing. The bits are the same."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.kernels.cpu.jit import compiled
from shardwise.kernels.reference.random import FIRST_FACTOR, SECOND_FACTOR


@compiled
def _below(steps: Any, bases: Any, salt: Any, threshold: Any, out: Any) -> None:
    for row in range(len(bases)):
        base = bases[row]
        for column in range(len(steps)):
            word = base + steps[column]
            word = ((word ^ (word >> np.uint64(30))) * FIRST_FACTOR) ^ salt
            word = (word ^ (word >> np.uint64(27))) * SECOND_FACTOR
            out[row, column] = (word ^ (word >> np.uint64(31))) >> np.uint64(1) < threshold


def bernoulli(steps: Any, bases: Any, key: Any, threshold: Any, dtype: np.dtype) -> np.ndarray:
    out = np.empty((len(bases), len(steps)), bool)
    _below(steps, bases, key[1], threshold, out)
    return out.ravel()
