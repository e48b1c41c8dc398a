"""Reading and writing a block at global indices, some of which belong to other ranks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.errors import IndexingError
from shardwise.kernels.registry import accelerated
from shardwise.layout import Box, Shape


@accelerated
def scatter(target: Array, places: tuple[Array, ...], values: Array, *, adds: bool) -> None:
    """Write or add `values` at `places`, which index the leading axes. A repeated place acts in order."""
    if adds:
        np.add.at(target, places, values)
    else:
        target[places] = values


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
            length = shape[axis]
            for extreme in (int(index.min()), int(index.max())) if index.size else ():
                if not -length <= extreme < length:
                    raise IndexingError(
                        f"index {extreme} is out of bounds for axis {axis} with size {length}"
                    )
            local[axis] = index.astype(np.int64) % max(length, 1) - box[axis].start
            self.held &= (local[axis] >= 0) & (local[axis] < len(box[axis]))
        positions = xp.nonzero(self.held)[1:] if aligned else ()
        self.axes = tuple(range(len(shape))) if aligned else axes
        self.places = tuple(local[a][self.held] if a in local else positions[a] for a in self.axes)

    def read(self, block: Array, shape: Shape) -> Array:
        """Zeros stand for what other ranks hold."""
        values = buffers.empty_like(block, shape)
        values.fill(0)
        values[None][self.held] = self._indexed_first(block)[self.places]
        return values

    def write(self, block: Array, values: Array, adds: bool) -> Array:
        scatter(self._indexed_first(block), self.places, values[None][self.held], adds=adds)
        return block

    def _indexed_first(self, block: Array) -> Array:
        return block.transpose(*self.axes, *(axis for axis in range(block.ndim) if axis not in self.axes))
