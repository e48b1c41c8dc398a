"""Histograms. Each rank counts its own block, and the counts are a partial sum.

Many bins are split instead, and each count goes to its bin's owner.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.kernels.reference import counting as kernels
from shardwise.layout import DistAttr, Shape
from shardwise.ops.creation import zeros
from shardwise.ops.elementwise.ufuncs import astype, require_cast
from shardwise.ops.indexing.gather import SPLIT_FROM_BYTES
from shardwise.ops.indexing.scatter import scatter
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import declare
from shardwise.runtime.mode import mode
from shardwise.runtime.moves import reduced
from shardwise.runtime.operands import as_tensor, lift
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor


def _counted_axes(a: Shape, weights: Shape | None) -> tuple[Any, Any]:
    if weights not in (None, a):
        raise ShapeError(f"the weights need the data's shape {a}, but have {weights}")
    axes = tuple(range(len(a)))
    return axes, None if weights is None else axes


def _histogram_signature(
    a: Shape, weights: Shape | None, edges: Shape | None, low: Any, high: Any, *, bins: int
) -> Signature:
    axes = _counted_axes(a, weights)
    inputs = (*axes, None if edges is None else (None,), low, high)
    owed: tuple[frozenset[Any], ...] = (frozenset(axes[0]), frozenset())
    return Signature(inputs, ((None,), (None,)), ((bins,), (bins + 1,)), reduced=owed)


def _histogram_dtypes(a: Array, weights: Any, edges: Any, low: Any, high: Any, *, bins: int) -> Any:
    spanned = np.result_type(a, low, high) if edges is None else edges.dtype
    counts = np.dtype(np.intp) if weights is None else weights.dtype
    return counts, np.result_type(spanned, float) if edges is None and spanned.kind in "iu" else spanned


@declare(
    "bin_values", "...,e,b->...", whole="eb", linear=((2,),), dtype=lambda a, edges, values: values.dtype
)
def _bin_values(a: Array, edges: Array, values: Array) -> Array:
    """The value of each element's bin; 0 outside the edges."""
    xp = array_module(a)
    bins = xp.clip(xp.searchsorted(edges, a, side="right") - 1, 0, len(values) - 1)
    return xp.where((a >= edges[0]) & (a <= edges[-1]), values[bins], values.dtype.type(0))


def _histogram_gradient(g: Any, out: Any, a: DistTensor, *_: Any, bins: int) -> tuple[Any, ...]:
    return None, None if g[0] is None else lambda: _bin_values(a, out[1], g[0]), None, None, None


@declare(
    "histogram",
    _histogram_signature,
    dtype=_histogram_dtypes,
    gradient=_histogram_gradient,
    saves=(0, "out"),
    raises=True,
)
def _histogram(a: Array, weights: Any, edges: Any, low: Any, high: Any, *, bins: int) -> tuple[Array, Array]:
    span = (
        None if edges is not None else tuple(end[()] if hasattr(end, "shape") else end for end in (low, high))
    )
    return kernels.histogram(a, bins if edges is None else edges, span, weights)


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if isinstance(bins, str):
        return NotImplemented
    model = next(value for value in (a, bins, weights) if isinstance(value, DistTensor))
    a, edges, low, high = as_tensor(a, model), None, None, None
    a = astype(a, np.uint8) if a.dtype == bool else a
    if np.ndim(bins):
        edges = as_tensor(bins, model).detach()
        if edges.ndim != 1 or not edges.size:
            raise ShapeError(f"bin edges lie along one axis, but have shape {edges.shape}")
        bins = edges.size - 1
    elif operator.index(bins) < 1:
        raise ArgumentError(f"a histogram needs at least one bin, not {bins}")
    elif range is not None:
        low, high = range
    elif a.size:
        low, high = reduced(a.min().detach(), "histogram"), reduced(a.max().detach(), "histogram")
    else:
        low, high = 0, 1
    counts, edges = _histogram(a.detach(), weights, edges, low, high, bins=operator.index(bins))
    edges = edges.detach()
    if density:
        counts = reduced(counts, "histogram")
        counts = counts / astype(np.diff(edges), float) / counts.sum()
    return counts, edges


def _bincount_signature(x: Shape, weights: Shape | None, *, length: int) -> Signature:
    return Signature(_counted_axes(x, weights), ((None,),), ((length,),))


@declare(
    "bincount", _bincount_signature, saves=(0,),
    dtype=lambda x, weights, length: np.dtype(np.intp if weights is None else np.float64),
    gradient=lambda g, _, x, weights, length: (None, lambda: g[x]),
)  # fmt: skip
def _bincount(x: Array, weights: Any, *, length: int, site: Site) -> Array:
    return (
        kernels.bincount(x, weights, length)
        if x.size
        else array_module(x).zeros(length, site.outputs[0].dtype)
    )


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> DistTensor:
    x, weights = lift((x, weights), "bincount")
    if np.ndim(x) != 1:
        raise ShapeError(f"bincount counts along one axis, but the shape is {np.shape(x)}; ravel it first")
    if x.dtype.kind not in "biu":
        raise DTypeError(f"bincount counts integers, not {x.dtype}")
    x = astype(x, np.intp)
    # Every rank needs the result's length, so one number tells all of them of a negative element too.
    highest = int(_highest(x).numpy(everywhere=True))
    if highest == np.iinfo(np.intp).max or minlength < 0:
        raise ArgumentError("bincount takes no negative element, and no negative minlength")
    length = max(highest + 1, operator.index(minlength))
    dims = x.dist_attr.sharded_dims
    if 8 * length < SPLIT_FROM_BYTES or x.mesh.count(dims) == 1 or not mode.implicit_comm:
        return _bincount(x, weights, length=length)
    terms = as_tensor(np.intp(1) if weights is None else weights, x)
    if weights is not None:
        _counted_axes(x.shape, terms.shape)
        require_cast(terms.dtype, np.dtype(np.float64), "safe", "bincount")
        terms = astype(terms, np.float64)
    counts = zeros(length, x.mesh, DistAttr.of(x.mesh, (dims,)), dtype=terms.dtype, device=x.device)
    return scatter(counts, [x], (0,), terms, np.add)


@declare("bincount_highest", "n->", reduction="max")
def _highest(x: Array) -> Array:
    xp = array_module(x)
    return xp.where(x.min() < 0, np.iinfo(np.intp).max, x.max()) if x.size else xp.asarray(-1, np.intp)
