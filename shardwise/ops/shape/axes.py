"""Ops that rearrange a tensor's axes."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.comm.plan import Transfer
from shardwise.errors import DTypeError, ShapeError
from shardwise.layout import Shape, TensorSpec, as_shape, normalize_axes, normalize_axis, parts
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.cost import DENSE_VIEW, STRIDED_VIEW
from shardwise.runtime.dispatch import declare
from shardwise.runtime.op import like_first
from shardwise.runtime.operands import as_tensor
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor


def moving(inputs: Any, outputs: Any, shapes: Any, **fields: Any) -> Signature:
    """The signature of an op that only moves its inputs' elements."""
    linear = (tuple(range(len(inputs))),)
    return Signature(tuple(inputs), tuple(outputs), tuple(shapes), linear=linear, only_moves=True, **fields)


def _resolved(old: Shape, shape: Any) -> Shape:
    """The new shape, with its -1 worked out."""
    try:
        new = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise DTypeError(f"a shape is an integer or a sequence of integers, not {shape!r}") from None
    size, known = math.prod(old), math.prod(length for length in new if length >= 0)
    unknown = sum(length < 0 for length in new)
    if unknown > 1 or (not known or size % known if unknown else size != known):
        raise ShapeError(f"cannot turn shape {old} into {new}; sizes must agree, and one length may be -1")
    return tuple(size // known if length < 0 else length for length in new)


def _groups(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Runs of old axes that hold the same elements as runs of new ones. Lone axes of length 1 drop out."""
    groups: list[tuple[range, range]] = []
    i = j = 0
    while i < len(old) and j < len(new) and 0 not in old:
        if (old[i] == 1) != (new[j] == 1):
            i, j = i + (old[i] == 1), j + (new[j] == 1)
            continue
        i_end, j_end = i + 1, j + 1
        while (surplus := math.prod(old[i:i_end]) - math.prod(new[j:j_end])) != 0:
            i_end, j_end = i_end + (surplus < 0), j_end + (surplus > 0)
        groups.append((range(i, i_end), range(j, j_end)))
        i, j = i_end, j_end
    return groups


def _reshape_signature(x: Shape, *, shape: Any) -> Signature:
    """Only a run's leading axis can be split, since only its parts are contiguous in the run."""
    new = _resolved(x, shape)
    leads = {after.start: before.start for before, after in _groups(x, new)}
    old_axes = tuple(axis if axis in leads.values() else None for axis in range(len(x)))
    return moving([old_axes], [tuple(leads.get(axis) for axis in range(len(new)))], [new])


def _reshape_exchange(inputs: Any, outputs: Any, **_: Any) -> dict[int, Transfer]:
    """Where old and new parts of a run end at different elements, the overhang moves."""
    old, new = inputs[0], outputs[0]
    groups = _groups(old.shape, new.shape)

    def flat_parts(spec: TensorSpec, axes: range) -> tuple[range, ...]:
        inner = math.prod(spec.shape[axes.start + 1 : axes.stop])
        lead_parts = parts(spec.shape[axes.start], spec.attr.part_count(axes.start))
        return tuple(range(part.start * inner, part.stop * inner) for part in lead_parts)

    held = [flat_parts(old, before) for before, _ in groups]
    wanted = [flat_parts(new, after) for _, after in groups]
    if held == wanted:
        return {}
    attr = old.attr.with_mapping(old.attr.dims_mapping[before.start] for before, _ in groups)
    flat = TensorSpec([axis[-1].stop for axis in held], attr, old.dtype, old.device)

    def unless_balanced(cuts: list[tuple[range, ...]]) -> Any:
        custom = tuple(None if cut == parts(cut[-1].stop, len(cut)) else cut for cut in cuts)
        return custom if any(custom) else None

    return {0: Transfer(flat, attr, unless_balanced(wanted), unless_balanced(held))}


def _reshape_gradient(g: DistTensor, _: Any, x: TensorSpec, shape: Any) -> tuple[DistTensor]:
    return (reshape(g, x.shape),)


@declare(
    "reshape",
    _reshape_signature,
    exchange=_reshape_exchange,
    dtype=like_first,
    gradient=_reshape_gradient,
    cost=DENSE_VIEW,
)
def _reshape(x: Array, *, shape: Any, site: Site) -> Array:
    return x.reshape(site.shape)


@implements(np.reshape)
def reshape(a: DistTensor, shape: Any, order: str = "C", *, copy: bool | None = None) -> DistTensor:
    if order == "F":
        return _reshape(a.T, shape=_resolved(a.shape, shape)[::-1]).T
    return _reshape(a, shape=shape) if order == "C" else NotImplemented


@implements(np.ravel)
def ravel(a: DistTensor, order: str = "C") -> DistTensor:
    return reshape(a, -1, order)


@implements(np.squeeze)
def squeeze(a: DistTensor, axis: Any = None) -> DistTensor:
    axes = (
        [i for i, length in enumerate(a.shape) if length == 1]
        if axis is None
        else normalize_axes(axis, a.ndim)
    )
    if any(a.shape[i] != 1 for i in axes):
        raise ShapeError(f"squeeze: axis {axis} of shape {a.shape} does not have length 1")
    return reshape(a, tuple(length for i, length in enumerate(a.shape) if i not in axes))


@implements(np.expand_dims)
def expand_dims(a: DistTensor, axis: Any) -> DistTensor:
    ndim = a.ndim + np.size(axis)
    axes, lengths = normalize_axes(axis, ndim), iter(a.shape)
    return reshape(a, tuple(1 if i in axes else next(lengths) for i in range(ndim)))


def with_ndim(a: Any, ndim: int) -> Any:
    """With leading axes of length 1 added until it has `ndim`."""
    return np.reshape(a, (1,) * (ndim - np.ndim(a)) + np.shape(a)) if np.ndim(a) < ndim else a


def _at_least(ndim: int) -> Any:
    return lambda *arrays: (
        tuple(with_ndim(a, ndim) for a in arrays) if len(arrays) > 1 else with_ndim(arrays[0], ndim).copy()
    )


implements(np.atleast_1d)(_at_least(1))
implements(np.atleast_2d)(_at_least(2))


def _permutation(axes: Any, ndim: int) -> tuple[int, ...]:
    order = tuple(reversed(range(ndim))) if axes is None else normalize_axes(axes, ndim)
    if len(order) != ndim:
        raise ShapeError(f"axes {axes} must name each of the tensor's {ndim} axes once")
    return order


def _transpose_signature(x: Shape, *, axes: Any = None) -> Signature:
    order = _permutation(axes, len(x))
    return moving([tuple(range(len(x)))], [order], [tuple(x[axis] for axis in order)])


def _transpose_gradient(g: DistTensor, *_: Any, axes: Any) -> tuple[DistTensor]:
    order = _permutation(axes, g.ndim)
    return (transpose(g, tuple(map(order.index, range(g.ndim)))),)


@declare(
    "transpose",
    _transpose_signature,
    dtype=like_first,
    gradient=_transpose_gradient,
    saves=(),
    cost=STRIDED_VIEW,
)
def _transpose(x: Array, *, axes: Any) -> Array:
    return x.transpose() if axes is None else x.transpose(axes)


@implements(np.transpose, np.permute_dims)
def transpose(a: DistTensor, axes: Any = None) -> DistTensor:
    return _transpose(a, axes=axes)


@implements(np.swapaxes)
def swapaxes(a: DistTensor, axis1: int, axis2: int) -> DistTensor:
    order = list(range(a.ndim))
    first, second = normalize_axis(axis1, a.ndim), normalize_axis(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, tuple(order))


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: DistTensor) -> DistTensor:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: DistTensor, source: Any, destination: Any) -> DistTensor:
    sources, places = normalize_axes(source, a.ndim), normalize_axes(destination, a.ndim)
    if len(sources) != len(places):
        raise ShapeError(f"moveaxis: source {source} and destination {destination} need equally many axes")
    placed, rest = dict(zip(places, sources, strict=True)), (i for i in range(a.ndim) if i not in sources)
    return transpose(a, tuple(placed[i] if i in placed else next(rest) for i in range(a.ndim)))


def check_broadcast(old: Shape, new: Shape) -> None:
    if len(old) > len(new) or any(a not in (1, b) for a, b in zip(old[::-1], new[::-1], strict=False)):
        raise ShapeError(f"shape {old} cannot be broadcast to {new}")


def _broadcast_signature(x: Shape, *, shape: Shape) -> Signature:
    check_broadcast(x, shape)
    extra = len(shape) - len(x)
    axes = tuple(i + extra if length == shape[i + extra] else None for i, length in enumerate(x))
    return moving([axes], [tuple(range(len(shape)))], [shape])


@declare(
    "broadcast_to",
    _broadcast_signature,
    dtype=like_first,
    gradient=lambda g, *_, shape: (g,),
    saves=(),
    cost=STRIDED_VIEW,
)
def _broadcast_to(x: Array, *, shape: Shape, site: Site) -> Array:
    return array_module(x).broadcast_to(x, site.shape)


@implements(np.broadcast_to)
def broadcast_to(array: DistTensor, shape: Any, subok: bool = False) -> DistTensor:
    return _broadcast_to(array, shape=as_shape(shape))


def tensors_of(values: Any) -> list[DistTensor]:
    """The values, with plain ones as replicated tensors beside the first DistTensor."""
    values = list(values)
    model = next(value for value in values if isinstance(value, DistTensor))
    return [as_tensor(value, model) for value in values]


def common_shape(tensors: Any) -> Shape:
    return Signature.elementwise([tensor.shape for tensor in tensors]).shapes[0] or ()


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[DistTensor, ...]:
    tensors = tensors_of(args)
    return tuple(broadcast_to(tensor, common_shape(tensors)) for tensor in tensors)


def _triangle_signature(x: Shape, **_: Any) -> Signature:
    return moving([tuple(range(len(x)))], [tuple(range(len(x)))], [x])


def _triangle_gradient(g: DistTensor, *_: Any, **attrs: Any) -> tuple[DistTensor]:
    return (_triangle(g, **attrs),)


@declare("triangle", _triangle_signature, dtype=like_first, gradient=_triangle_gradient, saves=())
def _triangle(x: Array, *, k: int, lower: bool, site: Site) -> Array:
    xp, (rows, columns) = array_module(x), site.box[-2:]
    return (xp.tril if lower else xp.triu)(x, k + rows.start - columns.start)


def _as_matrix(m: DistTensor) -> DistTensor:
    if not m.ndim:
        raise ShapeError("tril and triu need a tensor with at least one axis")
    return broadcast_to(m, m.shape * 2) if m.ndim == 1 else m


@implements(np.tril)
def tril(m: DistTensor, k: int = 0) -> DistTensor:
    return _triangle(_as_matrix(m), k=operator.index(k), lower=True)


@implements(np.triu)
def triu(m: DistTensor, k: int = 0) -> DistTensor:
    return _triangle(_as_matrix(m), k=operator.index(k), lower=False)
