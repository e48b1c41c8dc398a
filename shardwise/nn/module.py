"""A Module is a plain object whose attributes hold tensors and other modules."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from shardwise.backend.dtypes import as_dtype, is_float
from shardwise.errors import ArgumentError, DTypeError, ShapeError, UsageError
from shardwise.layout import DistAttr, PlacementsLike, as_attr
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.random import Generator
from shardwise.runtime.access import history_of, overwrite, relayout, spec_of, stored, widen_gradient
from shardwise.runtime.distribute import shard_tensor
from shardwise.runtime.mode import mode
from shardwise.runtime.moves import moved
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import leaves, walk


class Module:
    """Define `forward`, and keep tensors and modules in attributes, or in lists and dicts there.

    A tensor made with `requires_grad=True` is a parameter. One tensor under two names is a tied parameter.
    """

    training = True
    _input_placements: PlacementsLike = None
    _output_placements: PlacementsLike = None

    def forward(self, *args: Any, **options: Any) -> Any:
        raise UsageError(f"{type(self).__name__} has no forward method; define one")

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self._input_placements is not None:
            args = _first_placed(args, self._input_placements)
        result = self.forward(*args, **options)
        mode.interpreter.returned(self, result)
        if self._output_placements is None:
            return result
        if isinstance(result, tuple):
            return _first_placed(result, self._output_placements)
        return _first_placed((result,), self._output_placements)[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy draws from the original's generators. With copies of them, it would repeat its masks."""
        for rng in leaves(vars(self), Generator):
            memo.setdefault(id(rng), rng)
        return copy._reconstruct(self, memo, *self.__reduce_ex__(4))  # type: ignore[attr-defined]

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, under the name "", and all inside it."""
        return [(name, value) for name, value in members(self) if isinstance(value, Module)]

    def named_parameters(self) -> list[tuple[str, DistTensor]]:
        """Each parameter once, under the first of its names."""
        return [(name, tensor) for name, tensor in tensors_of(self).items() if tensor.requires_grad]

    def parameters(self) -> list[DistTensor]:
        return [param for _, param in self.named_parameters()]

    def zero_grad(self) -> None:
        for tensor in tensors_of(self).values():
            tensor.grad = None

    def train(self, training: bool = True) -> Self:
        """Switch dropout on or off."""
        for _, module in self.named_modules():
            module.training = training
        return self

    def eval(self) -> Self:
        return self.train(False)

    def to(self, device: str) -> Self:
        """Move all tensors to a device, in place."""
        for tensor in tensors_of(self).values():
            relayout(tensor, tensor.detach().to(device), spec_of(tensor).gathered)
        return self

    def astype(self, dtype: Any) -> Self:
        """Store all floating-point tensors as `dtype`, in place. 16-bit ones get float32 gradients."""
        if not is_float(as_dtype(dtype)):
            raise DTypeError(f"parameters are floating-point numbers, not {as_dtype(dtype)}")
        for tensor in tensors_of(self).values():
            if is_float(tensor.dtype):
                relayout(tensor, astype(stored(tensor), dtype), spec_of(tensor).gathered)
                widen_gradient(tensor)
        return self

    def state_dict(self) -> dict[str, DistTensor]:
        """Each tensor once, frozen ones too, as `sw.save` takes them. Later steps do not change it."""
        return {name: stored(tensor) for name, tensor in tensors_of(self).items()}

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Take the values of tensors on any mesh, or of plain arrays. Layouts, dtypes and devices stay.

        Unless `strict`, names that only one side has are passed over.
        """
        names = {name: value for name, value in members(self) if _is_state(value)}
        given = {id(names[name]): name for name in state if name in names}
        missing = [name for name, tensor in tensors_of(self).items() if id(tensor) not in given]
        unknown = [name for name in state if name not in names]
        if strict and (missing or unknown):
            raise ArgumentError(
                f"the state does not fit this {type(self).__name__}: it lacks {_few(missing)} and has "
                f"{_few(unknown)} besides; pass strict=False to load the rest"
            )
        for name in given.values():
            if np.shape(state[name]) != names[name].shape:
                raise ShapeError(
                    f"{name} has shape {names[name].shape}, but the state's has {np.shape(state[name])}"
                )
        for name in given.values():
            tensor, value = names[name], state[name]
            if isinstance(value, DistTensor):
                value = moved(stored(value), tensor.dist_attr, "load_state_dict")
            else:
                value = shard_tensor(value, tensor.mesh, tensor.dist_attr)
            overwrite(tensor, astype(value, tensor.dtype).to(tensor.device))


def members(model: Any) -> Iterator[tuple[str, Any]]:
    """Every module and tensor in `model`, under each of its dotted names."""
    tensors: dict[str, Any] = {}
    for path, value in walk(model, lambda node: isinstance(node, Module)):
        if isinstance(value, Module | DistTensor):
            name = ".".join(map(str, path))
            if _is_state(value) and tensors.setdefault(name, value) is not value:
                raise ArgumentError(
                    f"two tensors are both named {name!r}, as under the keys 1 and '1', or a key with a dot; "
                    "rename one"
                )
            yield name, value


def _is_state(value: Any) -> bool:
    """A result that `forward` happened to keep in an attribute is not."""
    return isinstance(value, DistTensor) and history_of(value) is None


def tensors_of(model: Any) -> dict[str, DistTensor]:
    found: dict[int, tuple[str, DistTensor]] = {}
    for name, value in members(model):
        if _is_state(value):
            found.setdefault(id(value), (name, value))
    return dict(found.values())


def overlaid(attr: DistAttr, placements: PlacementsLike) -> DistAttr:
    """`placements` as a layout; a dict leaves the mesh dims that it does not name as they are in `attr`."""
    if isinstance(placements, DistAttr):
        return as_attr(placements, placements.mesh, attr.ndim)
    if isinstance(placements, Mapping):
        named = {attr.mesh.dim(dim): placement for dim, placement in placements.items()}
        placements = {**dict(enumerate(attr.placements)), **named}
    return as_attr(placements, attr.mesh, attr.ndim)


def _first_placed(values: tuple[Any, ...], placements: PlacementsLike) -> tuple[Any, ...]:
    if not values or not isinstance(values[0], DistTensor):
        raise DTypeError("a module with ':input' or ':output' placements needs a DistTensor first there")
    return moved(values[0], overlaid(values[0].dist_attr, placements), "reshard"), *values[1:]


def _few(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "") or "nothing"
