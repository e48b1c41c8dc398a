"""Dropout's mask in one kernel, with the same bits as on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.buffers import contiguous, empty_like
from shardwise.backend.devices import Array
from shardwise.kernels.cuda.launch import over_elements


def bernoulli(steps: Array, bases: Array, key: Array, threshold: Any, dtype: np.dtype) -> Array:
    out = empty_like(steps, (bases.size * steps.size,), bool)
    words = (contiguous(array).view(np.int64) for array in (steps, bases, key))
    over_elements("random.bernoulli", (), out, *words, int(threshold) - 1, steps.size, size=out.size)
    return out
