"""Tensors that are made in place: each rank computes its own block, and none builds the whole."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array, module_for
from shardwise.comm.dtypes import as_dtype
from shardwise.errors import ArgumentError, DTypeError
from shardwise.layout import PlacementsLike, ProcessMesh, Shape, TensorSpec, as_attr, as_shape
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import SCALAR_TYPES, Function, define_op
from shardwise.runtime.ops.moves import moved
from shardwise.runtime.tensor import DistTensor


def creation_signature(*parameters: Shape | None, shape: Shape, **_: Any) -> Signature:
    """For an op that can compute any block of `shape` from a few replicated parameters."""
    whole = tuple(None if parameter is None else (None,) * len(parameter) for parameter in parameters)
    return Signature(whole, (tuple(range(len(shape))),), (shape,))


def stated_dtype(*_: Any, dtype: np.dtype, **__: Any) -> np.dtype:
    return dtype


def create(
    op: Function,
    parameters: tuple[Any, ...],
    shape: Any,
    mesh: ProcessMesh,
    placements: PlacementsLike,
    dtype: Any,
    device: str | None,
    requires_grad: bool = False,
    **attrs: Any,
) -> DistTensor:
    """Call an op that has `creation_signature`. Its kernel gets `shape`, `dtype` and `device` as options."""
    shape, device = as_shape(shape), device or "cpu"
    layout = as_attr(placements, mesh, len(shape))
    made = op(
        *parameters, layout=layout.reduced(), shape=shape, dtype=as_dtype(dtype), device=device, **attrs
    )
    made = moved(made, layout, op.name)
    if requires_grad:
        made.requires_grad = True
    return made


@define_op("full", creation_signature, dtype=stated_dtype)
def _full(value: Any, *, shape: Shape, dtype: np.dtype, device: str, site: Site) -> Array:
    block = buffers.empty(site.shape, dtype, device)
    block[...] = value
    return block


def full(
    shape: Any,
    fill_value: Any,
    mesh: ProcessMesh,
    placements: PlacementsLike = None,
    *,
    dtype: Any = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> DistTensor:
    """A tensor whose elements are all `fill_value`."""
    if isinstance(fill_value, np.ndarray) and not fill_value.ndim:
        fill_value = fill_value[()]
    if type(fill_value) not in SCALAR_TYPES or fill_value is None:
        raise DTypeError(f"full(shape, fill_value, mesh) fills with one number, not {fill_value!r}")
    dtype = np.asarray(fill_value).dtype if dtype is None else dtype
    return create(_full, (fill_value,), shape, mesh, placements, dtype, device, requires_grad)


def zeros(
    shape: Any, mesh: ProcessMesh, placements: PlacementsLike = None, *, dtype: Any = float, **options: Any
) -> DistTensor:
    """A tensor of zeros. `options` are `requires_grad` and `device`."""
    return full(shape, 0, mesh, placements, dtype=float if dtype is None else dtype, **options)


def ones(
    shape: Any, mesh: ProcessMesh, placements: PlacementsLike = None, *, dtype: Any = float, **options: Any
) -> DistTensor:
    """A tensor of ones. `options` are `requires_grad` and `device`."""
    return full(shape, 1, mesh, placements, dtype=float if dtype is None else dtype, **options)


def zeros_for(like: TensorSpec | DistTensor, dtype: Any = None) -> DistTensor:
    """Zeros with the shards of a tensor or spec, as a gradient starts out."""
    return zeros(
        like.shape, like.mesh, like.dist_attr.reduced(), dtype=dtype or like.dtype, device=like.device
    )


@define_op("arange", creation_signature, dtype=stated_dtype)
def _arange(start: Any, step: Any, *, shape: Shape, dtype: np.dtype, device: str, site: Site) -> Array:
    # As NumPy does it: the step is the difference of the first two elements, once they have the dtype.
    first, second = np.array([start, start + step if shape[0] > 1 else start]).astype(dtype)
    working = np.dtype(np.float32) if dtype.kind in "fV" and dtype.itemsize == 2 else dtype
    first, second = np.array([first], working), np.array([second], working)
    index = module_for(device).arange(site.box[0].start, site.box[0].stop).astype(working)
    return (first[0] + index * (second - first)[0]).astype(dtype, copy=False)


def arange(*arguments: Any, dtype: Any = None, device: str | None = None, **where: Any) -> DistTensor:
    """arange([start,] stop[, step], mesh, placements=None): NumPy's `arange`, spread over a mesh."""
    count = next((i for i, value in enumerate(arguments) if isinstance(value, ProcessMesh)), len(arguments))
    where.update(zip(("mesh", "placements"), arguments[count:], strict=False))
    if not 1 <= count <= 3 or "mesh" not in where:
        raise ArgumentError("call it as arange([start,] stop[, step], mesh, placements)")
    numbers = arguments[:count]
    start, stop, step = (*((0, *numbers) if count == 1 else numbers), where.pop("step", 1))[:3]
    if step == 0:
        raise ArgumentError("the step of arange cannot be 0")
    exact = all(isinstance(number, int | np.integer) for number in (start, stop, step))
    length = len(range(start, stop, step)) if exact else max(0, math.ceil((stop - start) / step))
    if dtype is None:
        dtype = np.result_type(np.int64, *(np.asarray(number).dtype for number in numbers))
    mesh, placements, requires_grad = (
        where.pop("mesh"),
        where.pop("placements", None),
        where.pop("requires_grad", False),
    )
    if where:
        raise ArgumentError(f"arange has no option {min(where)!r}")
    return create(_arange, (start, step), length, mesh, placements, dtype, device, requires_grad)
