"""Medians and quantiles. They are exact, and the ranks swap only samples of their data to find them."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module, device_of, to_device
from shardwise.backend.dtypes import is_float, working_dtype
from shardwise.errors import raise_as_own
from shardwise.kernels.reference import order
from shardwise.layout import DistAttr, Shape, TensorSpec, normalize_axes
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.indexing.owners import split_dims
from shardwise.ops.indexing.selection import Selection, expected_exchanges
from shardwise.ops.indexing.sorting import as_slices
from shardwise.ops.released import once_fell_back
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import declare
from shardwise.runtime.moves import moved, reduced
from shardwise.runtime.op import like_first
from shardwise.runtime.operands import as_tensor
from shardwise.runtime.registry import implements
from shardwise.runtime.routing import Routing, share
from shardwise.runtime.tensor import DistTensor

# Hyndman and Fan's plotting positions, (alpha, beta), for the methods that interpolate.
_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}


def _signature(x: Shape, places: Shape, *, axes: tuple[int, ...]) -> Signature:
    slices = (None, *(axis for axis in range(len(x)) if axis not in axes))
    return Signature((tuple(range(len(x))), slices), (slices, slices), (places, places))


def _routing(x: TensorSpec, places: TensorSpec, *, layout: Any, axes: tuple[int, ...]) -> Routing:
    """Where the slices are so short that samples would outweigh them, the shards move to another axis."""
    attr, others = x.attr.reduced(), [axis for axis in range(x.ndim) if axis not in axes]
    dims, rest = split_dims(attr, axes)
    ranks, itemsize, questions = x.mesh.count(dims), x.dtype.itemsize, places.shape[0] * share(x, axes=others)
    expected = expected_exchanges(share(x, axes=axes), questions, ranks, itemsize)
    expected += [math.ceil(questions / ranks) * 2 * itemsize] * 2
    longest = max(others, key=lambda axis: share(x, axes=[axis]), default=None)
    if (
        longest is not None
        and share(x, axes=[longest]) >= ranks
        and sum(expected) > share(x) * itemsize / ranks
    ):
        mapping = [
            () if axis in axes else own + dims * (axis == longest)
            for axis, own in enumerate(attr.dims_mapping)
        ]
        attr = attr.with_mapping(mapping)
        dims, rest = split_dims(attr, axes)
    slices = DistAttr.of(x.mesh, ((), *rest))
    return Routing([attr, slices], [slices, slices], dims, expected)


def _gradient(g: Any, out: Any, x: DistTensor, _: Any, axes: tuple[int, ...]) -> tuple[Any, None]:
    """Elements that tie for a place share its gradient."""
    total: Any = 0
    for given, values in zip(g, out, strict=True):
        for number in range(len(values) if given is not None else 0):
            is_it = x == np.expand_dims(values[number], axes)
            ties = astype(np.maximum(is_it.sum(axes, keepdims=True), 1), given.dtype)
            total = total + np.where(is_it, np.expand_dims(given[number], axes) / ties, 0)
    return total if isinstance(total, DistTensor) else None, None


@declare(
    "order_statistics", _signature, routing=_routing, dtype=like_first, gradient=_gradient, saves=(0, "out")
)
def _at_places(x: Array, places: Array, *, axes: tuple[int, ...], site: Site) -> tuple[Array, Array]:
    """The values at these places of each sorted slice, and at the next places or else the last."""
    xp, router, slices = array_module(x), site.router, order.sort(as_slices(x, axes))
    places = places.reshape(len(places), len(slices))
    if router.size == 1:
        rows = xp.arange(len(slices))
        pair = [slices[rows, places], slices[rows, xp.minimum(places + 1, slices.shape[1] - 1)]]
    else:
        lengths = [math.prod(len(site.inputs[0].box(peer)[axis]) for axis in axes) for peer in router.group]
        found = Selection(router, slices, lengths, to_device(places, "cpu").T + 1).neighbours()
        pair = list(to_device(np.ascontiguousarray(found.T), device_of(x)))
    lower, upper = (values.astype(x.dtype).reshape(site.shape) for values in pair)
    return lower, upper


class _Slices:
    """The slices of a tensor that are each reduced to one value."""

    def __init__(self, name: str, x: DistTensor, axis: Any, skips_nan: bool) -> None:
        self.name, self.x, self.axes = name, reduced(x, name), normalize_axes(axis, x.ndim)
        self.shape = tuple(length for axis, length in enumerate(x.shape) if axis not in self.axes)
        self.count: Any = x.size // math.prod(self.shape)
        self._is_nan: Any = None
        if is_float(x.dtype) and skips_nan:
            count = reduced((self.x == self.x).sum(self.axes), name)
            self.count, self._is_nan = np.maximum(count, 1), count == 0
        elif is_float(x.dtype):
            self._is_nan = reduced((self.x != self.x).any(self.axes), name)

    def around(self, places: Any, count: int) -> list[Any]:
        """The values at `count` places in each slice, and after them."""
        places = as_tensor(np.clip(places, 0, self.count - 1).astype(np.intp), self.x)
        pair = _at_places(self.x, np.broadcast_to(places, (count, *self.shape)), axes=self.axes)
        layout = DistAttr.of(self.x.mesh, ((), *split_dims(self.x.dist_attr, self.axes)[1]))
        return [moved(values, layout, self.name) for values in pair]

    def finished(self, values: Any, leading: Shape, dtype: np.dtype, keepdims: bool) -> DistTensor:
        if self._is_nan is not None:
            values = np.where(self._is_nan, values.dtype.type(np.nan), values)
        kept = tuple(1 if axis in self.axes else length for axis, length in enumerate(self.x.shape))
        return astype(values, dtype).reshape(leading + (kept if keepdims else self.shape))


def _has_rule(a: Any) -> bool:
    return isinstance(a, DistTensor) and a.size > 0 and a.dtype.kind != "c"


def _result_dtype(function: Any, a: DistTensor, *arguments: Any, **options: Any) -> np.dtype:
    """NumPy's, which also checks the arguments."""
    try:
        return function(np.ones((1,) * a.ndim, a.dtype), *arguments, **options).dtype
    except (TypeError, ValueError) as error:
        raise_as_own(error, function.__name__)


def _median(
    function: Any, a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> DistTensor:
    if not _has_rule(a):
        return NotImplemented
    slices = _Slices(function.__name__, a, axis, function is np.nanmedian)
    dtype = _result_dtype(function, a, axis)
    wide, is_even = working_dtype(dtype), np.expand_dims(slices.count % 2 == 0, 0)
    lower, upper = (astype(values, wide) for values in slices.around((slices.count - 1) // 2, 1))
    middle = (lower + np.where(is_even, upper, wide.type(0))) / np.where(is_even, wide.type(2), wide.type(1))
    return slices.finished(middle, (), dtype, keepdims)


def _place(method: str, n: Any, q: Any) -> tuple[Any, Any]:
    """Where the quantile lies among n sorted values: a place, and the next one's weight or None."""
    if method in ("lower", "higher", "nearest"):
        return {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}[method]((n - 1) * q), None
    if method == "inverted_cdf":
        return np.ceil(n * q - 1), None
    if method == "closest_observation":
        return np.rint(n * q) - 1, None
    if method in _POSITIONS:
        alpha, beta = _POSITIONS[method]
        exact = n * q + (alpha + q * (1 - alpha - beta)) - 1
    else:
        exact = n * q - 1 if method == "averaged_inverted_cdf" else (n - 1) * q
    place = np.floor(exact)
    weight = exact - place
    if method == "midpoint":
        weight = np.where(weight == 0, 0.0, 0.5)
    elif method == "averaged_inverted_cdf":
        weight = np.where(weight == 0, 0.5, 1.0)
    return place, weight


def _quantile(
    function: Any,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> DistTensor:
    if not _has_rule(a):
        return NotImplemented
    name, q = function.__name__, q.numpy(everywhere=True) if isinstance(q, DistTensor) else q
    dtype = _result_dtype(function, a, q, normalize_axes(axis, a.ndim), method=method)
    slices = _Slices(name, a, axis, name.startswith("nan"))
    q = np.true_divide(q, 100) if name.endswith("percentile") else np.asarray(q)
    place, weight = _place(method, slices.count, q.reshape(-1, *[1] * len(slices.shape)))
    lower, upper = slices.around(place, q.size)
    if weight is not None and (q.dtype.kind == "f" or method != "linear"):
        # As NumPy does it, from the nearer end. Past either end of the slice, both values are that end's.
        upper = np.where(place < 0, lower, np.where(place >= slices.count - 1, lower, upper))
        step, is_far = upper - lower, weight >= 0.5
        lower = np.where(is_far, upper, lower) + step * np.where(is_far, weight - 1, weight).astype(dtype)
    return slices.finished(lower, q.shape, dtype, keepdims)


for _function in (np.median, np.nanmedian, np.quantile, np.nanquantile, np.percentile, np.nanpercentile):
    _handler = _median if "median" in _function.__name__ else _quantile
    implements(_function)(partial(once_fell_back(_handler, _function.__name__), _function))
