"""Adding up weights by bin in a fixed order. CuPy adds them atomically, so replicas would differ."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.buffers import contiguous
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import is_float
from shardwise.errors import DTypeError
from shardwise.kernels.cuda.launch import over_rows


def bincount(ids: Array, weights: Array | None, length: int) -> Array:
    if weights is None or weights.dtype.kind == "c":
        return NotImplemented
    return _sums(ids, contiguous(weights, np.float64), length)


def histogram(a: Array, bins: Any, span: Any, weights: Array | None) -> Any:
    if a.dtype.kind == "c":
        raise DTypeError(f"CuPy has no histogram for {a.dtype}; take the real part or the absolute value")
    if weights is None:
        return NotImplemented
    xp, a = array_module(a), a.ravel()
    edges = xp.histogram(a, bins, span)[1]
    length = edges.size - 1
    # The last bin includes its right edge.
    ids = xp.where(a == edges[-1], length, xp.searchsorted(edges, a, side="right")) - 1
    return _sums(ids, weights.ravel(), length).astype(weights.dtype, copy=False), edges


def _sums(ids: Array, weights: Array, length: int) -> Array:
    """In 64 bits. Ids outside range(length) are left out."""
    xp = array_module(ids)
    if weights.dtype.kind == "c":
        sums = xp.empty(length, np.complex128)
        sums.real, sums.imag = _sums(ids, weights.real, length), _sums(ids, weights.imag, length)
        return sums
    order = xp.argsort(ids)
    starts = xp.searchsorted(ids[order], xp.arange(length + 1))
    terms = weights[order].astype(np.float64 if is_float(weights.dtype) else np.int64, copy=False)
    sums = xp.empty(length, terms.dtype)
    if length:
        c_type = "double" if is_float(terms.dtype) else "Index"
        over_rows("counting.sum_runs", (c_type,), sums, terms, starts, rows=length, columns=ids.size or 1)
    return sums
