"""TensorSpec: all that is known of a tensor but its values."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from shardwise.errors import AxisError, DTypeError, LayoutError, ShapeError
from shardwise.layout.attr import DistAttr
from shardwise.layout.mesh import ProcessMesh
from shardwise.layout.splits import Box, box_shape

Shape = tuple[int, ...]


class TensorSpec:
    """Global shape, layout, dtype and device. Equal specs are one object, so they make fast cache keys.

    `gathered` is set on a fully sharded parameter: the layout in which ops see it.
    """

    __slots__ = ("__weakref__", "attr", "device", "dtype", "gathered", "nbytes", "shape", "size")
    _interned: ClassVar[WeakValueDictionary[Any, TensorSpec]] = WeakValueDictionary()

    shape: Shape
    attr: DistAttr
    dtype: np.dtype
    device: str
    gathered: DistAttr | None
    size: int
    nbytes: int

    def __new__(
        cls,
        shape: Iterable[int],
        attr: DistAttr,
        dtype: Any = np.float32,
        device: str = "cpu",
        gathered: DistAttr | None = None,
    ) -> TensorSpec:
        if not isinstance(attr, DistAttr):
            raise LayoutError(f"a TensorSpec takes a shape and a DistAttr, but got {attr!r}")
        key = (tuple(map(operator.index, shape)), attr, np.dtype(dtype), device, gathered)
        spec = cls._interned.get(key)
        if spec is None:
            if len(as_shape(key[0])) != attr.ndim:
                raise LayoutError(f"shape {key[0]} has {len(key[0])} axes, but dims_mapping has {attr.ndim}")
            spec = cls._interned[key] = object.__new__(cls)
            for name, value in zip(("shape", "attr", "dtype", "device", "gathered"), key, strict=True):
                object.__setattr__(spec, name, value)
            object.__setattr__(spec, "size", math.prod(spec.shape))
            object.__setattr__(spec, "nbytes", spec.size * spec.dtype.itemsize)
        return spec

    @property
    def mesh(self) -> ProcessMesh:
        return self.attr.mesh

    @property
    def dist_attr(self) -> DistAttr:
        """The name that DistTensor uses, so that code can take either."""
        return self.attr

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def box(self, rank: int) -> Box:
        return self.attr.box(self.shape, rank)

    def local_shape(self, rank: int) -> Shape:
        return box_shape(self.box(rank))

    def with_attr(self, attr: DistAttr) -> TensorSpec:
        if attr is self.attr and self.gathered is None:
            return self
        return TensorSpec(self.shape, attr, self.dtype, self.device)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a TensorSpec cannot be changed; make a new one")

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorSpec, (self.shape, self.attr, self.dtype, self.device, self.gathered)

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)} {self.attr}"

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {self.attr!r}, {self.dtype.name}, {self.device!r})"


def as_shape(shape: Any) -> Shape:
    try:
        lengths = tuple(
            map(operator.index, shape if type(shape) is tuple or np.iterable(shape) else (shape,))
        )
    except TypeError:
        raise DTypeError(f"a shape is an integer or a sequence of integers, not {shape!r}") from None
    if lengths and min(lengths) < 0:
        raise ShapeError(f"shape {lengths} has a negative length")
    return lengths


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def normalize_axis(axis: Any, ndim: int) -> int:
    try:
        index = operator.index(axis)
    except TypeError:
        raise DTypeError(f"an axis is an integer, not {axis!r}") from None
    if not -ndim <= index < ndim:
        raise AxisError(index, ndim)
    return index % ndim


def normalize_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """One axis, several, or all of them (None), counted from the front."""
    if axes is None:
        return tuple(range(ndim))
    if type(axes) is int or not np.iterable(axes):
        return (normalize_axis(axes, ndim),)
    found = tuple([normalize_axis(axis, ndim) for axis in axes])
    if len(set(found)) != len(found):
        raise ShapeError(f"axes {tuple(axes)} name an axis twice")
    return found
