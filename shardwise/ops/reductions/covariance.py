"""Covariances and correlations. Over split observations, ranks exchange only means and one small matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.ops.composing import NoRule, composes, refuse, tensors
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.shape.axes import with_ndim
from shardwise.runtime.moves import reduced


def _weights(x: Any, given: Any, name: str) -> Any:
    weights = astype(tensors(x, given)[1], float)
    if weights.shape != x.shape[1:]:
        raise NoRule
    refuse(weights < 0, ArgumentError, f"cov: {name} cannot be negative")
    if name == "fweights":
        refuse(weights != np.round(weights), DTypeError, "cov: fweights are whole numbers")
    return weights


@composes(np.cov)
def cov(
    m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None, fweights: Any = None,
    aweights: Any = None, *, dtype: Any = None,
) -> Any:  # fmt: skip
    given = tensors(*(value for value in (m, y, fweights, aweights) if value is not None))[
        : 1 + (y is not None)
    ]
    if any(x.ndim > 2 for x in given):
        raise ShapeError(f"cov takes vectors or matrices, but the shapes are {[x.shape for x in given]}")
    if ddof is not None and ddof != int(ddof):
        raise ArgumentError(f"cov: ddof is a whole number, not {ddof}")
    # NumPy's versions disagree about a single observation.
    if any(not x.size or (not rowvar and x.ndim == 2 and len(x) == 1) for x in given):
        raise NoRule
    dtype = np.result_type(*given, float) if dtype is None else dtype
    rows = [astype(with_ndim(x if rowvar else x.T, 2), dtype) for x in given]
    x: Any = rows[0] if y is None else np.concatenate(rows)
    ddof = int(not bias) if ddof is None else ddof
    counts = 1.0 if fweights is None else _weights(x, fweights, "fweights")
    trust = 1.0 if aweights is None else _weights(x, aweights, "aweights")
    weights: Any = None if fweights is None and aweights is None else counts * trust
    x = astype(x - reduced(np.average(x, 1, weights, keepdims=True), "cov"), x.dtype)
    if weights is None:
        freedom, weighted = max(x.shape[1] - ddof, 0), x
    else:
        total = reduced(weights.sum(), "cov")
        freedom, weighted = np.maximum(total - ddof * (weights * trust).sum() / total, 0), x * weights
    return (reduced(x @ weighted.T.conj(), "cov") / freedom).squeeze()


@composes(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(np.diagonal(c).real)
    c = c / deviations[:, None] / deviations
    return c.real.clip(-1, 1) + 1j * c.imag.clip(-1, 1) if c.dtype.kind == "c" else c.clip(-1, 1)
