"""The three kinds of value, and which of them a result becomes. `methods.py` attaches what computes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwise.comm.world import world_size
from shardwise.errors import ArgumentError
from shardwise.graph import shapes_only
from shardwise.layout import ProcessMesh, Shape, TensorSpec
from shardwise.numpy.views import Order, View, is_permuted, order_of, whole_view
from shardwise.ops.placement import is_held, is_large, split_layout, world_mesh
from shardwise.runtime.access import alias
from shardwise.runtime.distribute import shard_tensor
from shardwise.runtime.interpreter import EAGER
from shardwise.runtime.mode import mode, switched
from shardwise.runtime.moves import moved, reduced
from shardwise.runtime.operands import replicated
from shardwise.runtime.storage import NO_DATA, Pending
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.wrappers import Wrapper


class Array(Wrapper):
    __slots__ = ()

    def _wrap(self, result: DistTensor) -> Any:
        return as_laid_out(result) if result.ndim else from_tensor(result)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, key: Any) -> Any: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...


class Small(Array, np.ndarray):
    """NumPy's own array, whole on every rank. It differs only in splitting large results."""

    __slots__ = ()

    def _read(self, beside: ProcessMesh | None = None) -> Any:
        return replicated(plain(self), beside or world_mesh()) if is_held(self.dtype) else plain(self)


class Base:
    """The tensor that an array and its views share."""

    __slots__ = ("tensor", "writes")

    def __init__(self, tensor: DistTensor) -> None:
        self.tensor, self.writes = tensor, 0


class Distributed(Array):
    """An array whose value is a DistTensor's, or a view of such an array."""

    __slots__ = ("__weakref__", "_base", "_view", "_writeable", "base")

    def __init__(self, base: Base, view: View | None = None, owner: Distributed | None = None) -> None:
        # Most arrays are temporaries in C order, which need no View.
        self._base, self._view, self._writeable, self.base = base, view, True, owner

    def _read(self, beside: ProcessMesh | None = None) -> DistTensor:
        return self._base.tensor if self._view is None else self._view.read(self._base.tensor)

    def _chain(self) -> View:
        spec = self._base.tensor._spec
        return self._view or whole_view(spec.shape, spec.dtype)

    def _spec(self) -> TensorSpec:
        """That of its value, found without reading it."""
        with shapes_only():
            return self._chain().read(DistTensor(Pending.of(NO_DATA), self._base.tensor._spec))._spec

    def _through(self, view: View) -> Any:
        """The array for a view of the same base."""
        if 0 in view.shape:
            empty = np.empty(view.shape, view.dtype).view(Small)
            empty.flags.writeable = self._writeable and view.writeable
            return empty
        array = Distributed(self._base, view, self if self.base is None else self.base)
        array._writeable = self._writeable and view.writeable
        return array

    def _written(self) -> DistTensor:
        """The base's tensor, for a write through this array."""
        if not self._writeable:
            raise ArgumentError("assignment destination is read-only; write to a .copy()")
        self._base.writes += 1
        return self._base.tensor

    @property
    def shape(self) -> Shape:
        return (self._view or self._base.tensor._spec).shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        try:
            self._view = self.reshape(shape, copy=False)._view
        except ArgumentError:
            raise AttributeError("this shape needs a copy of the array; use .reshape()") from None

    @property
    def dtype(self) -> np.dtype:
        return (self._view or self._base.tensor._spec).dtype

    @property
    def strides(self) -> tuple[int, ...]:
        return self._chain().strides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Scalar(Array):
    """A number that is not read until Python needs it, since reading would cut a recording."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: DistTensor) -> None:
        self._tensor = tensor

    def _read(self, beside: ProcessMesh | None = None) -> DistTensor:
        return self._tensor

    def _number(self) -> Any:
        return self._tensor.numpy()[()]


def plain(array: Any) -> np.ndarray:
    return np.ndarray.view(array, np.ndarray)


def can_read(tensor: DistTensor) -> bool:
    """Whether a plain array would serve as well: no recording, gradient, device or sub-mesh is lost."""
    return (
        mode.interpreter is EAGER
        and tensor._slot is None
        and tensor._spec.device == "cpu"
        and tensor._spec.attr.mesh.size() == world_size()
    )


def as_laid_out(tensor: DistTensor, order: Order | None = None) -> Distributed:
    """A new array with the tensor's value and layout."""
    return Distributed(Base(alias(tensor)), whole_view(tensor.shape, tensor.dtype, order) if order else None)


def from_tensor(tensor: DistTensor, operands: Sequence[Any] = (), order: Order | None = None) -> Any:
    """A new array or scalar for a result. One that is whole on every rank is split if it is large."""
    spec = tensor._spec
    if not spec.shape:
        return tensor.numpy()[()] if can_read(tensor) else Scalar(alias(reduced(tensor, "numpy")))
    if not spec.attr.sharded_dims or not spec.size:
        if is_large(spec.shape, spec.dtype):
            if not any(_is_kept_whole(operand, spec) for operand in operands):
                tensor = moved(tensor, split_layout(spec.shape, spec.mesh), "split")
        elif can_read(tensor) and spec.mesh == world_mesh():
            value = tensor.numpy()
            if order is not None:
                value = value.transpose(order).copy().transpose(np.argsort(order))
            return value.view(Small)
    return as_laid_out(tensor, order)


def _is_kept_whole(operand: Any, result: TensorSpec) -> bool:
    """A large operand is replicated because the user or a slice made it so, and its results follow it."""
    attr = operand._spec.attr if type(operand) is DistTensor else None
    return attr is not None and not attr.sharded_dims and not attr.partial and operand.size >= result.size


def from_numpy(value: Any) -> Any:
    """For a plain array that nothing else refers to. Anything else stays as it is."""
    if type(value) is not np.ndarray:
        return value
    if not is_large(value.shape, value.dtype):
        return value.view(Small)
    tensor = shard_tensor(value, world_mesh(), split_layout(value.shape))
    return as_laid_out(tensor, order_of(value) if is_permuted(value) else None)


def edit(target: Any, change: Callable[[DistTensor], Any], beside: ProcessMesh | None = None) -> Any:
    """Let `change` write to any kind of array as it would to a tensor."""
    with switched(released_layouts=False):
        if type(target) is Distributed:
            return target._chain().edit(target._written(), change)
        if type(target) is DistTensor:
            return change(target)
        tensor = replicated(target, beside or world_mesh())
        result = change(tensor)
    target[...] = tensor.numpy()
    return result
