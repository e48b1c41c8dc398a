"""x[key] and x[key] = value: NumPy's rules for a key, put in terms of slices, index arrays and masks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.backend.devices import device_of
from shardwise.errors import ArgumentError, DTypeError, IndexingError, UsageError, raise_as_own
from shardwise.layout import Shape, TensorSpec
from shardwise.ops.elementwise.in_place import check_writable
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.indexing import masks
from shardwise.ops.indexing.gather import gather, picked_shape
from shardwise.ops.indexing.scatter import scatter
from shardwise.ops.shape.axes import broadcast_to, check_broadcast, moveaxis, reshape
from shardwise.ops.shape.slicing import Index, Piece, assemble, index_box, index_shape, sliced, span, whole
from shardwise.runtime.cache import memoized
from shardwise.runtime.dispatch import bind
from shardwise.runtime.moves import moved
from shardwise.runtime.operands import as_tensor, replicated
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.views import Missed, mark_view, still_missed
from shardwise.runtime.wrappers import Wrapper


@dataclass(frozen=True)
class _Key:
    """A key in two stages: `basic` cuts a block out, and `arrays` then pick along some of its axes."""

    basic: Index
    arrays: dict[int, Any]
    """By the first axis of the block that each addresses. A mask addresses as many as it has."""
    front: int
    """Where the picked axes stand in the result."""

    def lone_mask(self) -> tuple[range, Any] | None:
        if len(self.arrays) == 1:
            ((axis, array),) = self.arrays.items()
            if array.dtype == bool:
                return range(axis, axis + array.ndim), array
        return None


def _entry(entry: Any) -> Any:
    if isinstance(entry, Wrapper) and not isinstance(entry, np.ndarray):
        return entry._read()
    if (
        entry is None
        or entry is Ellipsis
        or isinstance(entry, slice | DistTensor)
        or device_of(entry) != "cpu"
    ):
        return entry
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        return int(entry)
    array = np.asarray(entry)
    if array.dtype.kind in "biu":
        return array
    if not array.size and not isinstance(entry, np.ndarray):
        return array.astype(np.intp)
    raise IndexingError(
        f"an index is an integer, a slice, ..., None, or an array of integers or bools: {entry!r}"
    )


def _axes_taken(entry: Any) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if getattr(entry, "dtype", None) == np.dtype(bool) else 1


def _range(entry: slice, length: int) -> range:
    try:
        return span(range(length)[entry])
    except TypeError:
        raise DTypeError(f"the bounds of a slice are integers or None: {entry!r}") from None
    except ValueError:
        raise ArgumentError("the step of a slice cannot be 0") from None


@memoized
def _parse(key: Any, spec: TensorSpec) -> _Key:
    entries, shape = list(map(_entry, key if isinstance(key, tuple) else (key,))), spec.shape
    spare = len(shape) - sum(map(_axes_taken, entries))
    dots = sum(entry is Ellipsis for entry in entries)
    if spare < 0 or dots > 1:
        raise IndexingError(f"too many indices, or more than one ..., for a tensor of shape {shape}")
    basic: list[range | int | None] = []
    arrays, picks, front, axis = {}, [], None, 0
    for position, entry in enumerate(entries if dots else [*entries, Ellipsis]):
        taken = spare if entry is Ellipsis else _axes_taken(entry)
        lengths = shape[axis : axis + taken]
        if entry is Ellipsis:
            basic += whole(lengths)
        elif entry is None or isinstance(entry, slice):
            basic.append(entry and _range(entry, lengths[0]))
        else:
            # Beside an array, an integer counts as one in deciding where the picked axes go.
            at = len(index_shape(tuple(basic)))
            front = at if front is None else front
            picks.append(position)
            if isinstance(entry, int):
                if not -lengths[0] <= entry < lengths[0]:
                    raise IndexingError(
                        f"index {entry} is out of bounds for axis {axis} with size {lengths[0]}"
                    )
                basic.append(entry % lengths[0])
            else:
                if entry.dtype == bool and entry.shape != lengths:
                    raise IndexingError(f"a mask of shape {entry.shape} does not match the axes {lengths}")
                if entry.dtype.kind not in "biu":
                    raise IndexingError(f"indices must be integers or bools, not {entry.dtype}")
                arrays[at] = entry if taken else entry.reshape(1)
                basic += whole(lengths) or [None]
        axis += taken
    together = bool(picks) and picks[-1] - picks[0] == len(picks) - 1
    return _Key(tuple(basic), arrays, (front or 0) if together else 0)


def _index_tensors(key: _Key, x: DistTensor) -> tuple[list[DistTensor], tuple[int, ...]]:
    """The key's arrays as integer tensors of one shape, and the axes that they address."""
    found = {}
    for axis, array in key.arrays.items():
        for offset, index in enumerate(np.nonzero(array) if array.dtype == bool else [array]):
            found[axis + offset] = as_tensor(index, x)
    shapes = [index.shape for index in found.values()]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexingError(f"index arrays of shapes {shapes} cannot be broadcast together") from None
    return [broadcast_to(index, shape) for index in found.values()], tuple(found)


def _shifted(x: DistTensor, axes: range, start: int) -> DistTensor:
    """With the run `axes` moved to begin at `start`."""
    return x if axes.start == start else moveaxis(x, axes, range(start, start + len(axes)))


def getitem(x: DistTensor, key: Any) -> DistTensor:
    parsed = _parse(key, x._spec)
    is_whole = parsed.arrays and parsed.basic == whole(x.shape)
    result = x if is_whole else bind(sliced, (x,), {"index": parsed.basic})
    if parsed.arrays and (masked := parsed.lone_mask()):
        picked = masks.select(_shifted(result, masked[0], 0), as_tensor(masked[1], x))
        result = _shifted(picked, range(1), parsed.front)
    elif parsed.arrays:
        indices, axes = _index_tensors(parsed, x)
        result = _shifted(gather(result, indices, axes), range(indices[0].ndim), parsed.front)
    # A 0-D tensor stands for one of NumPy's integers, which gives a view.
    if not parsed.arrays or all(type(a) is DistTensor and not a.ndim for a in parsed.arrays.values()):
        return mark_view(result, x, True, None if parsed.arrays else parsed.basic)
    result._view = None
    return result


def setitem(x: DistTensor, key: Any, value: Any, ufunc: np.ufunc | None = None) -> None:
    """With a ufunc, its `at`; `value` is then a tensor or None."""
    if x._view is not None and x._view.is_selection:
        raise UsageError(
            "this tensor is the result of indexing, and a write to it would not reach the original; "
            "assign in one step, as in x[2, 0] = v, or call .copy() first"
        )
    check_writable(x)
    parsed, layout = _parse(key, x._spec), x.dist_attr
    if ufunc is not None and not parsed.arrays:
        return setitem(x, key, ufunc(sliced(x, index=parsed.basic), *[value][: ufunc.nin - 1]))
    values = value if ufunc else _as_values(value, x)
    index = None if parsed.arrays else parsed.basic
    missed = type(x._block) is Missed and still_missed(x, index, value)
    if not parsed.arrays:
        x._become(_with_block(x, parsed.basic, values))
    elif parsed.basic == whole(x.shape):
        x._become(moved(_with_picks(x, parsed, values, ufunc), layout, "setitem"))
    else:
        block = _with_picks(sliced(x, index=parsed.basic), parsed, values, ufunc)
        x._become(_with_block(x, parsed.basic, block))
    if missed and index != whole(x.shape):
        x._block = Missed(x._block, missed)
    x._note_write("an assignment")


def _as_values(value: Any, x: DistTensor) -> DistTensor:
    if isinstance(value, DistTensor | Wrapper):
        return astype(as_tensor(value, x), x.dtype)
    try:
        array = value.astype(x.dtype) if device_of(value) != "cpu" else np.asarray(value, x.dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise_as_own(error, f"cannot store this value in a tensor of {x.dtype}")
    return replicated(array, x.mesh, x.device, copy=False)


def _fitted_shape(shape: Shape, ndim: int) -> Shape:
    """With `ndim` axes, where adding or dropping leading axes of length 1 can do that."""
    extra = len(shape) - ndim
    return shape[extra:] if extra > 0 and shape[:extra] == (1,) * extra else (1,) * -extra + shape


def _fitted(values: DistTensor, ndim: int) -> DistTensor:
    return reshape(values, _fitted_shape(values.shape, ndim))


def _with_block(x: DistTensor, index: Index, values: DistTensor) -> DistTensor:
    by_axis, pieces = _placement(index, values.shape)
    if by_axis != values.shape:
        values = reshape(values, by_axis)
    return assemble(x, values, layout=x.dist_attr, shape=x.shape, pieces=pieces, donate=(0,))


@memoized
def _placement(index: Index, given: Shape) -> tuple[Shape, tuple[Piece]]:
    """The shape that gives values one axis for each of the indexed tensor's, and where they go."""
    shape = index_shape(index)
    fitted = _fitted_shape(given, len(shape))
    check_broadcast(fitted, shape)
    lengths = iter(fitted)
    by_entry = [1 if isinstance(entry, int) else next(lengths) for entry in index]
    by_axis = tuple(length for length, entry in zip(by_entry, index, strict=True) if entry is not None)
    return by_axis, (Piece(whole(by_axis), index_box(index)),)


def _with_picks(x: DistTensor, key: _Key, values: Any, ufunc: np.ufunc | None) -> DistTensor:
    if ufunc is None and (masked := key.lone_mask()):
        axes, mask = masked
        values = _shifted(_fitted(values, x.ndim - len(axes) + 1), range(key.front, key.front + 1), 0)
        result = masks.filled(_shifted(x, axes, 0), as_tensor(mask, x), values)
        return _shifted(result, range(len(axes)), axes.start)
    indices, addressed = _index_tensors(key, x)
    if values is not None:
        values = _fitted(values, len(picked_shape(x, indices, addressed)))
        values = _shifted(values, range(key.front, key.front + indices[0].ndim), 0)
    return scatter(x, indices, addressed, values, ufunc)
