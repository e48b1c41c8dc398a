"""`ufunc.reduceat`. Each rank reduces its own piece of each segment, and the result is a partial."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.devices import Array, to_device
from shardwise.backend.dtypes import REDUCERS, identity, working_dtype
from shardwise.errors import IndexingError
from shardwise.layout import Shape, normalize_axis, resized
from shardwise.ops.composing import NoRule, ask_numpy, composes, indices_along, needs_gradient, read, tensors
from shardwise.ops.elementwise.choosing import digitize
from shardwise.ops.elementwise.gradients import masked
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import declare
from shardwise.runtime.moves import reduced
from shardwise.runtime.op import like_first


def _signature(x: Shape, starts: Shape, *, axis: int, reduction: str) -> Signature:
    axes = tuple(range(len(x)))
    result = tuple(None if a == axis else a for a in axes)
    return Signature((axes, (None,)), (result,), (resized(x, axis, starts[0]),), reduction=reduction)


def _gradient(g: Any, out: Any, x: Any, starts: Any, axis: int, reduction: str) -> tuple[Any, None]:
    """For starts that rise."""
    segment = digitize(indices_along(x, axis), starts) - 1
    counted = (segment >= 0).reshape(-1, *[1] * (x.ndim - axis - 1))

    def spread(y: Any) -> Any:
        return np.take(reduced(y, "reduceat"), segment, axis)

    def totals(y: Any, kind: str) -> Any:
        return _reduceat(astype(y, g.dtype), starts, axis=axis, reduction=kind)

    if reduction == "prod":
        # The product of the others. Dividing alone would fail at a zero.
        zero = x == 0
        others = spread(g * totals(x + zero, "prod")) / (x + zero)
        return masked(others, counted & (spread(totals(zero, "sum")) == zero)), None
    if reduction != "sum":
        # Equal extremes share the gradient.
        counted = counted & ((x == spread(out)) | (x != x))
        g = g / totals(counted, "sum")
    return masked(spread(g), counted), None


@declare("reduceat", _signature, dtype=like_first, gradient=_gradient)
def _reduceat(x: Array, starts: Array, *, axis: int, reduction: str, site: Site) -> Array:
    # On the host, since CuPy has only sums, and takes them as differences of running sums.
    device, x, starts = site.outputs[0].device, to_device(x, "cpu"), to_device(starts, "cpu")
    held, neutral = site.input_boxes[0][axis], x.dtype.type(identity(reduction, x.dtype))
    # As in NumPy, a segment that would be empty is the one element at its start.
    stops = np.maximum(np.append(starts[1:], site.inputs[0].shape[axis]), starts + 1)
    starts, stops = (np.clip(ends - held.start, 0, len(held)) for ends in (starts, stops))
    padded = np.concatenate([x, np.full(resized(x.shape, axis, 1), neutral)], axis)
    pieces = REDUCERS[reduction].reduceat(padded, starts, axis, x.dtype)
    is_here = (starts < stops).reshape(-1, *[1] * (x.ndim - axis - 1))
    return to_device(np.where(is_here, pieces, neutral), device)


def reduceat(reduction: str, array: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Any:
    x, starts = tensors(array, indices)[0], np.asarray(read(indices, "reduceat"))
    if starts.ndim != 1 or starts.dtype.kind not in "iu" or not (starts.size and x.ndim):
        raise NoRule
    if needs_gradient(x) and (starts[1:] <= starts[:-1]).any():
        raise NoRule
    axis = normalize_axis(axis, x.ndim)
    if starts.min() < 0 or starts.max() >= x.shape[axis]:
        raise IndexingError(f"reduceat: an index is not in range({x.shape[axis]})")
    dtype = ask_numpy(REDUCERS[reduction].reduceat, np.ones(1, x.dtype), [0], dtype=dtype).dtype
    x, starts = tensors(astype(astype(x, dtype), working_dtype(dtype)), starts.astype(np.intp))
    return astype(_reduceat(x, starts, axis=axis, reduction=reduction), dtype)


def _handler(reduction: str) -> Any:
    return lambda array, indices, axis=0, dtype=None: reduceat(reduction, array, indices, axis, dtype)


for _reduction, _ufunc in REDUCERS.items():
    composes((_ufunc, "reduceat"))(_handler(_reduction))
