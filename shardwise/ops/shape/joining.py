"""Joining, splitting, shifting and padding tensors."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.layout import Shape, TensorSpec, normalize_axes, normalize_axis, resized
from shardwise.ops.creation import zeros_for
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.shape.axes import expand_dims, moving, ravel, reshape, tensors_of, with_ndim
from shardwise.ops.shape.slicing import Piece, along, assemble, sliced, span, whole
from shardwise.rules import Signature, register_rule
from shardwise.runtime.cache import memoized
from shardwise.runtime.call import Site
from shardwise.runtime.cost import STRIDED_VIEW
from shardwise.runtime.dispatch import bind, declare
from shardwise.runtime.op import like_first
from shardwise.runtime.operands import replicated
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor


def _is_split(x: DistTensor, axis: int) -> bool:
    return bool(x.dist_attr.dims_mapping[axis])


def all_but(axis: int, ndim: int) -> tuple[int | None, ...]:
    return tuple(None if other == axis else other for other in range(ndim))


def _joined_shape(shapes: Sequence[Shape], axis: int) -> Shape:
    if any(
        len(shape) != len(shapes[0]) or resized(shape, axis, 0) != resized(shapes[0], axis, 0)
        for shape in shapes
    ):
        raise ShapeError(f"to be joined along axis {axis}, shapes must agree on all others: {list(shapes)}")
    return resized(shapes[0], axis, sum(shape[axis] for shape in shapes))


def _concatenate_signature(*shapes: Shape, axis: int = 0) -> Signature:
    axis = normalize_axis(axis, len(shapes[0]))
    axes = all_but(axis, len(shapes[0]))
    return moving([axes] * len(shapes), [axes], [_joined_shape(shapes, axis)])


def _concatenate_gradient(g: DistTensor, _: Any, *terms: Any, axis: int) -> Sequence[DistTensor]:
    return split(g, tuple(itertools.accumulate(term.shape[axis] for term in terms[:-1])), axis)


@declare("concatenate", _concatenate_signature, gradient=_concatenate_gradient, saves=())
def _concatenate(*blocks: Array, axis: int, site: Site) -> Array:
    return np.concatenate(blocks, axis, out=buffers.empty_like(blocks[0], site.shape, site.outputs[0].dtype))


register_rule("concat", _concatenate.rule)


def join(sources: Sequence[tuple[DistTensor, range, int]], axis: int) -> DistTensor:
    """End to end along `axis`: from each tensor some indices, which fill a stretch of some length."""
    attrs = _end_to_end([(x._spec, take, length) for x, take, length in sources], axis)
    return bind(assemble, (None, *[x for x, _, _ in sources]), attrs)


@memoized
def _end_to_end(sources: Sequence[tuple[TensorSpec, range, int]], axis: int) -> dict[str, Any]:
    shape = _joined_shape([resized(x.shape, axis, length) for x, _, length in sources], axis)
    ends = list(itertools.accumulate((length for _, _, length in sources), initial=0))
    pieces = tuple(
        Piece(along(x.shape, axis, take), along(shape, axis, range(start, stop)))
        for (x, take, _), (start, stop) in zip(sources, itertools.pairwise(ends), strict=True)
    )
    return {"shape": shape, "pieces": pieces}


@implements(np.concatenate)
def concatenate(
    arrays: Any, axis: int | None = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> DistTensor:
    tensors = tensors_of(arrays)
    if dtype is not None:
        if not all(np.can_cast(x.dtype, dtype, casting) for x in tensors):
            raise DTypeError(
                f"concatenate cannot cast its inputs to {np.dtype(dtype)} by the rule {casting!r}"
            )
        tensors = [astype(x, dtype) for x in tensors]
    if axis is None:
        tensors, axis = [ravel(x) for x in tensors], 0
    if not tensors[0].ndim:
        raise ShapeError("0-D tensors have no axis to be joined along; use np.stack")
    axis = normalize_axis(axis, tensors[0].ndim)
    _joined_shape([x.shape for x in tensors], axis)
    if any(_is_split(x, axis) for x in tensors):
        return join([(x, range(x.shape[axis]), x.shape[axis]) for x in tensors], axis)
    return _concatenate(*tensors, axis=axis)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, **options: Any) -> DistTensor:
    tensors = tensors_of(arrays)
    if len({x.shape for x in tensors}) > 1:
        raise ShapeError(f"stack needs tensors of one shape, but got {[x.shape for x in tensors]}")
    return concatenate([expand_dims(x, axis) for x in tensors], axis, **options)


@implements(np.vstack)
def vstack(tup: Any, **options: Any) -> DistTensor:
    return concatenate([with_ndim(x, 2) for x in tup], 0, **options)


@implements(np.hstack)
def hstack(tup: Any, **options: Any) -> DistTensor:
    arrays = [with_ndim(x, 1) for x in tup]
    return concatenate(arrays, min(1, np.ndim(arrays[0]) - 1), **options)


@implements(np.column_stack)
def column_stack(tup: Any) -> DistTensor:
    return concatenate([x if x.ndim > 1 else reshape(x, (-1, 1)) for x in tensors_of(tup)], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> DistTensor:
    return concatenate([arr, values], axis)


def _sections(length: int, indices_or_sections: Any, equal: bool = True) -> list[range]:
    if np.ndim(indices_or_sections):
        cuts = [0, *map(operator.index, indices_or_sections), length]
    else:
        count = int(indices_or_sections)
        if count <= 0 or (equal and length % count):
            raise ShapeError(f"an axis of length {length} cannot be split into {count} equal sections")
        cuts = [i * (length // count) + min(i, length % count) for i in range(count + 1)]
    return [range(length)[start:stop] for start, stop in itertools.pairwise(cuts)]


def _split_signature(x: Shape, *, indices_or_sections: Any, axis: int = 0) -> Signature:
    axis = normalize_axis(axis, len(x))
    shapes = [resized(x, axis, len(section)) for section in _sections(x[axis], indices_or_sections)]
    return moving([all_but(axis, len(x))], [all_but(axis, len(x))] * len(shapes), shapes)


def _split_gradient(g: Any, outs: Any, _: Any, indices_or_sections: Any, axis: int) -> tuple[DistTensor]:
    filled = [zeros_for(out) if part is None else part for part, out in zip(g, outs, strict=True)]
    return (concatenate(filled, axis),)


@declare("split", _split_signature, dtype=like_first, gradient=_split_gradient, saves=(), cost=STRIDED_VIEW)
def _split(x: Array, *, indices_or_sections: Any, axis: int) -> list[Array]:
    before = (slice(None),) * axis
    return [x[(*before, slice(s.start, s.stop))] for s in _sections(x.shape[axis], indices_or_sections)]


def _cut(x: DistTensor, indices_or_sections: Any, axis: int, equal: bool) -> list[DistTensor]:
    axis = normalize_axis(axis, x.ndim)
    sections = _sections(x.shape[axis], indices_or_sections, equal)
    if _is_split(x, axis) or len(sections) == 1 or sum(map(len, sections)) != x.shape[axis]:
        results = [sliced(x, index=along(x.shape, axis, section)) for section in sections]
    else:
        cuts = tuple(itertools.accumulate(map(len, sections[:-1])))
        results = list(_split(x, indices_or_sections=cuts, axis=axis))
    return results


@implements(np.split)
def split(ary: DistTensor, indices_or_sections: Any, axis: int = 0) -> list[DistTensor]:
    return _cut(ary, indices_or_sections, axis, equal=True)


@implements(np.array_split)
def array_split(ary: DistTensor, indices_or_sections: Any, axis: int = 0) -> list[DistTensor]:
    return _cut(ary, indices_or_sections, axis, equal=False)


implements(np.hsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, min(1, ary.ndim - 1)))


@implements(np.flip)
def flip(m: DistTensor, axis: Any = None) -> DistTensor:
    axes = normalize_axes(axis, m.ndim)
    return sliced(m, index=tuple(span(r[::-1]) if i in axes else r for i, r in enumerate(whole(m.shape))))


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.roll)
def roll(a: DistTensor, shift: Any, axis: Any = None) -> DistTensor:
    if axis is None:
        return reshape(roll(ravel(a), shift, 0), a.shape)
    steps = _roll_steps(a._spec, shift, axis)
    for attrs in steps:
        a = bind(assemble, (None, a, a), attrs)
    return a if steps else a.copy()


@memoized
def _roll_steps(spec: TensorSpec, shift: Any, axis: Any) -> list[dict[str, Any]]:
    shifts = [0] * spec.ndim
    for steps, index in np.broadcast(shift, axis):
        shifts[normalize_axis(index, spec.ndim)] += int(steps)
    return [
        _end_to_end([(spec, range(cut, length), length - cut), (spec, range(cut), cut)], index)
        for index, (steps, length) in enumerate(zip(shifts, spec.shape, strict=True))
        if length and (cut := -steps % length)
    ]


@implements(np.pad)
def pad(
    array: DistTensor, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None
) -> DistTensor:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric") or type(pad_width) is dict:
        return NotImplemented
    steps = _pad_steps(array._spec, pad_width, mode, constant_values)
    for attrs, fills in steps:
        sources = [array] * len(attrs["pieces"])
        if fills:
            sources[0], sources[2] = (replicated(fill, array.mesh, array.device, False) for fill in fills)
        array = bind(assemble, (None, *sources), attrs)
    return array if steps else array.copy()


PadStep = tuple[dict[str, Any], list[np.ndarray]]
"""The options of `assemble`, and for a constant that is not 0 what stands before and after the tensor."""


@memoized
def _pad_steps(spec: TensorSpec, pad_width: Any, mode: str, constant_values: Any) -> list[PadStep]:
    if constant_values is not None and mode != "constant":
        raise ArgumentError(f"pad: constant_values has no meaning in mode {mode!r}")
    widths = _pairs(pad_width, spec.ndim, "pad_width")
    if widths.dtype.kind not in "iu":
        raise DTypeError(f"pad_width must be integers, not {pad_width!r}")
    if (widths < 0).any():
        raise ArgumentError(f"pad_width cannot be negative: {pad_width!r}")
    values = _pairs(0 if constant_values is None else constant_values, spec.ndim, "constant_values")
    if mode == "constant" and not values.any():
        shape = tuple((spec.shape + widths.sum(axis=1)).tolist())
        to = tuple(span(range(int(w), int(w) + n)) for (w, _), n in zip(widths, spec.shape, strict=True))
        return [({"shape": shape, "pieces": (Piece(whole(spec.shape), to),)}, [])]
    steps, dtype = [], spec.dtype
    for axis, (before, after) in enumerate(widths.tolist()):
        if before or after:
            steps.append(_padded(spec, axis, before, after, mode, values[axis]))
            spec = TensorSpec(steps[-1][0]["shape"], spec.attr)
    return [(attrs, [fill.astype(dtype) for fill in fills]) for attrs, fills in steps]


def _pairs(value: Any, ndim: int, name: str) -> np.ndarray:
    try:
        return np.broadcast_to(value, (ndim, 2))
    except ValueError:
        raise ShapeError(
            f"{name} needs a number, a pair, or a pair for each of {ndim} axes: {value!r}"
        ) from None


def _padded(x: TensorSpec, axis: int, before: int, after: int, mode: str, values: np.ndarray) -> PadStep:
    length = x.shape[axis]
    if mode == "constant":
        flat = TensorSpec(resized(x.shape, axis, 1), x.attr)
        sources = [(flat, range(1), before), (x, range(length), length), (flat, range(1), after)]
        return _end_to_end(sources, axis), [np.broadcast_to(value, flat.shape) for value in values]
    if not length:
        raise ShapeError(f"pad cannot extend the empty axis {axis} in mode {mode!r}")
    # NumPy pads the indices; each evenly spaced run of them is one piece.
    indices = np.pad(np.arange(length), (before, after), mode).tolist()  # type: ignore[call-overload]
    sides = [_runs(indices[:before]), [(range(length), length)], _runs(indices[before + length :])]
    return _end_to_end([(x, take, count) for side in sides for take, count in side], axis), []


def _runs(indices: list[int]) -> list[tuple[range, int]]:
    runs, start = [], 0
    while start < len(indices):
        stop = start + 1
        step = indices[stop] - indices[start] if stop < len(indices) else 0
        while stop < len(indices) and indices[stop] - indices[stop - 1] == step:
            stop += 1
        first = indices[start]
        runs.append(
            (range(first, indices[stop - 1] + step, step) if step else range(first, first + 1), stop - start)
        )
        start = stop
    return runs
