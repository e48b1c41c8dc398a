"""A sum of many arrays that reads each once and writes once."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import compiled
from shardwise.kernels.cpu.operands import are_single, flat
from shardwise.kernels.cpu.simd import WIDTH, load, prefetch, store

# Each count of terms is compiled by itself, and prefetchers follow only so many streams.
_MOST_TERMS = 16
# With so many streams, what is fetched further ahead is pushed out again before its turn.
_AHEAD = 6 * WIDTH


@compiled
def _sum(out: Array, terms: tuple[Array, ...]) -> None:
    for at in range(0, len(out), WIDTH):
        total = load(terms[0], at, 0)
        prefetch(out, at + _AHEAD)
        for term in terms:
            prefetch(term, at + _AHEAD)
        for index in range(1, len(terms)):
            total += load(terms[index], at, 0)
        store(out, at, total)


def _read_only(term: Array) -> Array:
    """The arrays of a tuple must be of one kind."""
    view: Array = flat(term)
    view.flags.writeable = False
    return view


def sum_arrays(*terms: Array) -> Any:
    dtype = terms[0].dtype
    if len(terms) > _MOST_TERMS or any(term.dtype != dtype for term in terms):
        return NotImplemented
    if dtype != np.float64 and not are_single(terms[0]):
        return NotImplemented
    out = buffers.empty_like(terms[0])
    _sum(flat(out), tuple(map(_read_only, terms)))
    return out
