"""Histograms of several variables, as counts of each point's flat bin number."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.errors import ShapeError
from shardwise.ops.composing import NoRule, ask_numpy, composes, read, tensors
from shardwise.runtime.moves import reduced
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import mapped


def _extremes(x: Any, axis: Any, name: str) -> np.ndarray:
    """Data of which NumPy makes the same edges as of `x`."""
    if not x.size:
        return np.empty((0, *x.shape[1:] * (axis == 0)), x.dtype)
    return read(np.stack([x.detach().min(axis), x.detach().max(axis)]), name)


def _plain(options: Any, name: str) -> Any:
    return mapped(lambda x: read(x, name)[()], options, DistTensor)


@composes(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    if isinstance(bins, str) or not isinstance(a, DistTensor):
        raise NoRule
    if weights is not None and np.shape(weights) != a.shape:
        raise ShapeError(f"the weights need the data's shape {a.shape}, but have {np.shape(weights)}")
    name = "histogram_bin_edges"
    return tensors(
        a, ask_numpy(np.histogram_bin_edges, _extremes(a, None, name), *_plain((bins, range), name))
    )[1]


def _histogram(function: Any, points: Any, bins: Any, span: Any, density: Any, weights: Any) -> Any:
    """`function` gives NumPy's edges for a matrix of points."""
    edges = function(_extremes(points, 0, "histogramdd"), *_plain((bins, span), "histogramdd"))
    # Two more bins on each axis take the points outside.
    shape, flat = [len(cuts) + 1 for cuts in edges], 0
    for x, cuts in zip(np.unstack(points.detach(), axis=1), edges, strict=True):
        flat = flat * (len(cuts) + 1) + np.digitize(x, cuts) - (x == cuts[-1])
    counts: Any = np.bincount(
        flat, None if weights is None else tensors(points, weights)[1], math.prod(shape)
    )
    counts = counts.reshape(shape)[(slice(1, -1),) * len(shape)].astype(float)
    if density:
        counts = reduced(counts, "histogramdd")
        counts = counts / math.prod(np.ix_(*map(np.diff, edges))) / counts.sum()
    return counts, tensors(points, *edges)[1:]


@composes(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    points = tensors(sample)[0] if hasattr(sample, "shape") else np.stack(tensors(*sample), -1)
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2:
        raise NoRule
    return _histogram(
        lambda *args: ask_numpy(np.histogramdd, *args)[1], points, bins, range, density, weights
    )


@composes(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    def edges_for(points: np.ndarray, *options: Any) -> Any:
        return ask_numpy(np.histogram2d, *points.T, *options)[1:]

    points = np.stack(tensors(x, y), -1)
    if points.ndim != 2:
        raise ShapeError(f"histogram2d takes two vectors, but the shape is {np.shape(x)}")
    counts, edges = _histogram(edges_for, points, bins, range, density, weights)
    return counts, *edges
