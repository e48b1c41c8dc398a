"""Meshes, placements and which block of a tensor a rank holds. Pure: nothing here needs MPI."""

from shardwise.layout.attr import DistAttr, PlacementsLike, as_attr
from shardwise.layout.mesh import ProcessMesh
from shardwise.layout.placements import Partial, Placement, Replicate, Shard
from shardwise.layout.spec import Shape, TensorSpec, as_shape, normalize_axes, normalize_axis, resized
from shardwise.layout.splits import Box, box_shape, box_slices, overlap, part, parts

__all__ = [
    "Box",
    "DistAttr",
    "Partial",
    "Placement",
    "PlacementsLike",
    "ProcessMesh",
    "Replicate",
    "Shape",
    "Shard",
    "TensorSpec",
    "as_attr",
    "as_shape",
    "box_shape",
    "box_slices",
    "normalize_axes",
    "normalize_axis",
    "overlap",
    "part",
    "parts",
    "resized",
]
