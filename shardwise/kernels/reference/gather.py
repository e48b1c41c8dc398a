"""Reading and writing a block at global indices, some of which belong to other ranks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module, device_of, to_device
from shardwise.backend.dtypes import is_float
from shardwise.errors import IndexingError
from shardwise.kernels.reference.grouping import as_matrix
from shardwise.kernels.reference.rows import add_to_rows
from shardwise.kernels.registry import accelerated
from shardwise.layout import Box, Shape


@accelerated
def scatter(target: Array, places: tuple[Array, ...], values: Array, *, adds: bool) -> None:
    """Write or add `values` at `places`, which index the leading axes. A repeated place acts in order."""
    if adds:
        np.add.at(target, places, values)
    else:
        target[places] = values


def apply_at(target: Array, places: tuple[Array, ...], values: Array | None, ufunc: np.ufunc | None) -> Array:
    """`ufunc.at(target, places, values)`, or else an assignment. The places are flat and in range."""
    adds = ufunc is np.add and values is not None and np.can_cast(values.dtype, target.dtype)
    if adds and is_float(target.dtype) and len(places) == 1 < target.ndim and target.flags.c_contiguous:
        add_to_rows(as_matrix(target), places[0], values, first=0, skip=None)
    elif ufunc is None or adds:
        scatter(target, places, values, adds=adds)
    else:
        # A GPU has few of these, and those act in no fixed order.
        on_host = to_device(target, "cpu")
        operands = [] if values is None else [to_device(values, "cpu")]
        ufunc.at(on_host, tuple(to_device(place, "cpu") for place in places), *operands)
        if on_host is not target:
            target[...] = to_device(on_host, device_of(target))
    return target


def indexed_first(block: Array, axes: tuple[int, ...]) -> Array:
    return block.transpose(*axes, *(axis for axis in range(block.ndim) if axis not in axes))


def in_range(index: Array, axis: int, length: int) -> Array:
    """As int64, and counted from the front."""
    extremes = (int(index.min()), int(index.max())) if index.size else (0,) * bool(length)
    for extreme in extremes:
        if not -length <= extreme < length:
            raise IndexingError(f"index {extreme} is out of bounds for axis {axis} with size {length}")
    index = index.astype(np.int64, copy=False)
    return index % length if min(extremes, default=0) < 0 else index


class Picks:
    """Which of the indices fall into the block `box` of a tensor of `shape`, and where.

    With `aligned`, the other axes are indexed by position, as in `take_along_axis`.
    """

    def __init__(
        self, indices: Sequence[Array], axes: tuple[int, ...], aligned: bool, shape: Shape, box: Box
    ) -> None:
        xp = array_module(indices[0])
        # A leading axis keeps 0-D indices from turning into scalars.
        indices = [index[None] for index in indices]
        self.held = xp.ones(indices[0].shape, bool)
        local = {}
        for axis, index in zip(axes, indices, strict=True):
            local[axis] = in_range(index, axis, shape[axis]) - box[axis].start
            self.held &= (local[axis] >= 0) & (local[axis] < len(box[axis]))
        positions = xp.nonzero(self.held)[1:] if aligned else ()
        self.axes = tuple(range(len(shape))) if aligned else axes
        self.places = tuple(local[a][self.held] if a in local else positions[a] for a in self.axes)

    def read(self, block: Array, shape: Shape) -> Array:
        """Zeros stand for what other ranks hold."""
        values = buffers.empty_like(block, shape)
        values.fill(0)
        values[None][self.held] = indexed_first(block, self.axes)[self.places]
        return values

    def write(self, block: Array, values: Array | None, ufunc: np.ufunc | None) -> Array:
        held = None if values is None else values[None][self.held]
        apply_at(indexed_first(block, self.axes), self.places, held, ufunc)
        return block
