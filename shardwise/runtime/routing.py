"""What a routed op declares. Its kernel moves rows itself, so one mesh dim may split several of its axes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from shardwise.layout import DistAttr, ProcessMesh, TensorSpec

Dims = tuple[int, ...]


class Routing(NamedTuple):
    inputs: Sequence[DistAttr | None]
    outputs: Sequence[DistAttr | None]
    dims: Dims = ()
    """The mesh dims that the kernel's router spans."""
    expected: Sequence[float] = ()
    """For each exchange, the bytes that a rank expects from each other one if the data is evenly spread."""
    mesh: ProcessMesh | None = None
    """That of `dims`, if it is not the outputs'."""

    @property
    def group_mesh(self) -> ProcessMesh:
        return self.mesh or next(filter(None, self.outputs)).mesh

    @property
    def peers(self) -> int:
        return self.group_mesh.count(self.dims) - 1


def without(mapping: Iterable[Dims], dims: Collection[int]) -> tuple[Dims, ...]:
    return tuple(tuple(dim for dim in axis if dim not in dims) for axis in mapping)


def share(spec: TensorSpec, attr: DistAttr | None = None, axes: Iterable[int] | None = None) -> int:
    """The elements of the largest block, in the layout `attr` and over `axes` if those are given."""
    layout = attr or spec.attr
    return math.prod(
        -(-spec.shape[a] // layout.part_count(a)) for a in (range(spec.ndim) if axes is None else axes)
    )


def expected_distinct(draws: float, among: float) -> float:
    """How many different things turn up in so many even draws."""
    return -among * math.expm1(-draws / among) if among else 0.0
