"""Merging sorted runs, with no branch that depends on the data."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import compiled, inlined

# Each doubling of the runs takes one more pass. Past this many, NumPy's vectorized sort is sooner done.
_MOST_RUNS = 8


@inlined
def _is_before(a: Any, b: Any) -> Any:
    return (a < b) | ((b != b) & (a == a))


@compiled
def _merge_two(out: Array, left: Array, right: Array) -> None:
    # From both ends at once: each step waits for the one before it, and the two chains overlap.
    one = np.uint64(1)
    i = j = front = np.uint64(0)
    m, n, back = np.uint64(len(left)), np.uint64(len(right)), np.uint64(len(out))
    while i + one < m and j + one < n:
        a, b, c, d = left[i], right[j], left[m - one], right[n - one]
        first, last = _is_before(b, a), _is_before(d, c)
        back -= one
        out[front], out[back] = b if first else a, c if last else d
        front += one
        i, j = i + one - np.uint64(first), j + np.uint64(first)
        m, n = m - np.uint64(last), n - one + np.uint64(last)
    while front < back:
        if i == m or (j < n and _is_before(right[j], left[i])):
            out[front], j = right[j], j + one
        else:
            out[front], i = left[i], i + one
        front += one


def merge(runs: Array, lengths: Sequence[int], kind: str | None) -> Any:
    ends = sorted(set(itertools.accumulate(lengths, initial=0)))
    if runs.dtype.char not in "iIlLqQfd" or len(ends) > _MOST_RUNS + 1:
        return NotImplemented
    spare = None
    while len(ends) > 2:
        spare = buffers.empty_like(runs) if spare is None else spare
        ends += ends[-1:] * (len(ends) % 2 == 0)
        for start, middle, stop in zip(ends[::2], ends[1::2], ends[2::2], strict=False):
            _merge_two(spare[start:stop], runs[start:middle], runs[middle:stop])
        runs, spare, ends = spare, runs, ends[::2]
    return runs
