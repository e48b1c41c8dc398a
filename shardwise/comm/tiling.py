"""Which global indices each rank of a mesh holds or wants, as arrays over all its ranks."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property, lru_cache

import numpy as np

from shardwise.layout import Box, DistAttr, ProcessMesh, Shape, box_slices, parts

Parts = tuple[tuple[range, ...] | None, ...]
"""For each axis, the indices of each of its parts; None stands for the usual balanced split."""

Region = tuple[slice, ...]


class Tiling:
    def __init__(self, shape: Shape, attr: DistAttr, custom: Parts | None = None) -> None:
        self.attr = attr
        self.mesh = attr.mesh
        self.parts = tuple(
            (custom and custom[axis]) or parts(length, attr.part_count(axis))
            for axis, length in enumerate(shape)
        )

    def box(self, rank: int) -> Box:
        return tuple(
            axis_parts[self.mesh.index(rank, dims)] if dims else axis_parts[0]
            for axis_parts, dims in zip(self.parts, self.attr.dims_mapping, strict=True)
        )

    @cached_property
    def spans(self) -> np.ndarray:
        """Lowest index, stride and count of each rank's part: shape (3, axes, ranks)."""
        spans = np.empty((3, len(self.parts), self.mesh.size()), np.int64)
        for axis, (axis_parts, dims) in enumerate(zip(self.parts, self.attr.dims_mapping, strict=True)):
            table = np.array([(min(p[0], p[-1]) if p else 0, abs(p.step), len(p)) for p in axis_parts])
            spans[:, axis] = table[indices_over(self.mesh, dims)].T
        return spans

    @cached_property
    def volumes(self) -> np.ndarray:
        return self.spans[2].prod(axis=0)


tiling = lru_cache(maxsize=512)(Tiling)


def indices_over(mesh: ProcessMesh, dims: Iterable[int]) -> np.ndarray:
    """`mesh.index(rank, dims)` for every rank, in mesh order."""
    return _indices_over(mesh.shape, tuple(dims))


@lru_cache(maxsize=256)
def _indices_over(shape: Shape, dims: tuple[int, ...]) -> np.ndarray:
    index = np.zeros(shape, np.int64)
    coordinates = np.indices(shape, sparse=True)
    for dim in dims:
        index = index * shape[dim] + coordinates[dim]
    return index.reshape(-1)


@lru_cache(maxsize=512)
def kept_lengths(mesh_shape: Shape, length: int, old: tuple[int, ...], new: tuple[int, ...]) -> np.ndarray:
    """For every rank, how much of an axis it holds under both the mesh dims `old` and `new`."""
    starts, stops = [], []
    for dims in (old, new):
        index, count = _indices_over(mesh_shape, dims), math.prod([mesh_shape[dim] for dim in dims])
        edges = np.array([*(part.start for part in parts(length, count)), length])
        starts.append(edges[index])
        stops.append(edges[1:][index])
    return np.maximum(np.minimum(*stops) - np.maximum(*starts), 0)


@lru_cache(maxsize=64)
def positions_in(mesh: ProcessMesh, other: ProcessMesh) -> np.ndarray:
    """Where each rank of `other` stands in `mesh`; -1 if it is not in it."""
    return np.array([mesh.position(rank) if rank in mesh else -1 for rank in other.ranks])


def shared_counts(held: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """How many elements pairs of spans have in common. Held spans have stride 1."""
    first, stride, count = wanted
    ahead = first - held[0]
    low = np.maximum(-(ahead // stride), 0)
    high = np.minimum(-((ahead - held[2]) // stride), count)
    return np.maximum(high - low, 0).prod(axis=0)


def shared_regions(held: Box, wanted: Box) -> tuple[Region, Region]:
    """The elements that two boxes share, as slices of the holder's block and of the wanter's."""
    in_held, in_wanted = [], []
    for have, want in zip(held, wanted, strict=True):
        near, far = (have.start, have.stop) if want.step > 0 else (have.stop - 1, have.start - 1)
        low, high = (min(max(-((want.start - edge) // want.step), 0), len(want)) for edge in (near, far))
        common = want[low:high]
        in_held.append(range(common.start - have.start, common.stop - have.start, common.step))
        in_wanted.append(slice(low, high))
    return box_slices(tuple(in_held)), tuple(in_wanted)
