"""Which new arrays are split when the caller names no layout, and along which axis."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from shardwise.backend.dtypes import bfloat16
from shardwise.comm.settings import settings
from shardwise.comm.world import init_mesh
from shardwise.layout import DistAttr, ProcessMesh, Shape

# With this many indices a rank, parts differ by at most an eighth.
_EVEN_FROM = 8


@cache
def world_mesh() -> ProcessMesh:
    return init_mesh()


def is_held(dtype: np.dtype) -> bool:
    """Whether a tensor can hold this dtype."""
    return (dtype.kind in "biufc" and dtype.isnative) or dtype == bfloat16


def is_large(shape: Shape, dtype: Any) -> bool:
    """Whether a new array of this shape and dtype is split."""
    nbytes = math.prod(shape) * dtype.itemsize
    return nbytes >= settings.distribute_from and bool(shape) and min(shape) > 0 and is_held(dtype)


def split_axis(shape: Shape, ranks: int) -> int:
    """The first axis that splits about evenly, or else the longest."""
    return next((axis for axis, n in enumerate(shape) if n >= _EVEN_FROM * ranks), shape.index(max(shape)))


def split_layout(shape: Shape, mesh: ProcessMesh | None = None, axis: int | None = None) -> DistAttr:
    mesh = mesh or world_mesh()
    axis = split_axis(shape, mesh.size()) if axis is None else axis
    return DistAttr.of(mesh, tuple(tuple(range(mesh.ndim)) * (i == axis) for i in range(len(shape))))
