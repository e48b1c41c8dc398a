"""Polynomials, as vectors of coefficients with the highest power first."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from shardwise.comm.log import user_frame
from shardwise.errors import ArgumentError, DTypeError
from shardwise.layout import DistAttr
from shardwise.ops.composing import NoRule, composes, indices_along, needed_whole, read, tensors
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.runtime.moves import moved


@composes(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    p, x = tensors(p, x)
    if p.ndim == 1:
        needed_whole("polyval", p)
        p = moved(p, DistAttr.replicated(p.mesh, 1), "polyval")
    total = np.zeros_like(x)
    for coefficient in p:
        total = total * x + coefficient
    return total


def _vectors(*polynomials: Any) -> list[Any]:
    vectors = [np.atleast_1d(p) for p in tensors(*polynomials)]
    if any(p.ndim > 1 for p in vectors):
        raise NoRule
    return vectors


def _aligned(a1: Any, a2: Any) -> list[Any]:
    vectors = _vectors(a1, a2)
    return [np.pad(p, (max(map(len, vectors)) - len(p), 0)) for p in vectors]


@composes(np.polyadd)
def polyadd(a1: Any, a2: Any) -> Any:
    return np.add(*_aligned(a1, a2))


@composes(np.polysub)
def polysub(a1: Any, a2: Any) -> Any:
    return np.subtract(*_aligned(a1, a2))


@composes(np.polymul)
def polymul(a1: Any, a2: Any) -> Any:
    a, b = (np.trim_zeros(p, "f") for p in _vectors(a1, a2))
    a, b = (p if p.size else np.pad(p, (0, 1)) for p in (a, b))
    return np.convolve(a, b)


def _count(m: Any) -> range:
    if m < 0:
        raise ArgumentError(f"the order m cannot be negative, but is {m}")
    return range(int(m))


@composes(np.polyder)
def polyder(p: Any, m: int = 1) -> Any:
    (p,) = _vectors(p)
    for _ in _count(m):
        p = p[:-1]
        p = p * (len(p) - indices_along(p, 0))
    return p.copy()


@composes(np.polyint)
def polyint(p: Any, m: int = 1, k: Any = None) -> Any:
    p, constants = _vectors(p, 0.0 if k is None else k)
    if 1 != len(constants) < m:
        raise ArgumentError(f"polyint takes one constant, or {m} of them, not {len(constants)}")
    for turn in _count(m):
        p = np.append(p / (len(p) - indices_along(p, 0)), constants[min(turn, len(constants) - 1)])
    return p.copy()


@composes(np.polyfit)
def polyfit(
    x: Any, y: Any, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    x, y, weights = (z + 0.0 for z in tensors(x, y, 1.0 if w is None else w))
    if deg < 0:
        raise ArgumentError(f"polyfit: the degree cannot be negative, but is {deg}")
    if (
        x.ndim != 1
        or not x.size
        or y.ndim > 2
        or y.shape[:1] != x.shape
        or (w is not None and weights.shape != x.shape)
    ):
        raise DTypeError(
            f"polyfit takes x, w and one or two axes of y of one length, not {x.shape}, {y.shape}"
        )
    count, rcond = int(deg) + 1, len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    powers = np.vander(x, count)
    if w is not None:
        powers, y = powers * weights[:, None], astype((y.T * weights).T, y.dtype)
    # Columns of one length make the problem better conditioned.
    scale = np.sqrt((powers * powers).sum(0))
    powers = powers / scale
    scaled, residuals, rank, singular_values = np.linalg.lstsq(powers, y, rcond)
    coefficients = (scaled.T / scale).T
    if full:
        return (
            coefficients,
            residuals,
            rank,
            singular_values,
            tensors(x, rcond)[1] if isinstance(rcond, np.generic) else rcond,
        )
    if read(rank, "polyfit") < count:
        frame, news = user_frame(), "polyfit: the fit is badly conditioned; try a lower degree"
        warnings.warn_explicit(news, np.exceptions.RankWarning, frame.f_code.co_filename, frame.f_lineno)
    if not cov:
        return coefficients
    if cov != "unscaled" and len(x) <= count:
        raise ArgumentError(f"polyfit needs more than {count} points to scale the covariance")
    spread = np.linalg.inv(moved(powers.T @ powers, DistAttr.replicated(x.mesh, 2), "polyfit")) / np.outer(
        scale, scale
    )
    variance = 1 if cov == "unscaled" else residuals / (len(x) - count)
    return coefficients, (spread if y.ndim == 1 else spread[..., None]) * variance
