"""What the NumPy functions that are made of other ops have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from shardwise.backend.devices import Array
from shardwise.backend.dtypes import bfloat16
from shardwise.errors import raise_as_own
from shardwise.layout import DistAttr
from shardwise.ops.creation import arange
from shardwise.ops.fallback import allow_gather
from shardwise.ops.released import once_fell_back
from shardwise.runtime.dispatch import declare
from shardwise.runtime.mode import mode
from shardwise.runtime.moves import reduced
from shardwise.runtime.operands import as_tensor
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import leaves

F = TypeVar("F", bound=Callable[..., Any])

SMALL_BYTES = 1024**2
"""Up to this size, gathering an operand that every rank needs is not worth a warning."""


class NoRule(Exception):
    """Raised inside a function under `composes`, it hands the call to the fallback."""


def composes(*functions: Any) -> Callable[[F], F]:
    """`implements`, for NumPy functions that took the fallback in the first release."""

    def register(handler: F) -> F:
        @functools.wraps(handler)
        def attempt(*args: Any, **options: Any) -> Any:
            try:
                return handler(*args, **options)
            except NoRule:
                return NotImplemented

        for key in functions:
            name = f"{key[0].__name__}.{key[1]}" if isinstance(key, tuple) else key.__name__
            implements(key)(once_fell_back(attempt, name))
        return handler

    return register


def tensors(*values: Any) -> list[Any]:
    """The values as tensors on one mesh. Strings, dates, masked arrays and the like have no rule."""
    model = next((value for value in values if isinstance(value, DistTensor)), None)
    if model is None:
        raise NoRule
    return [as_tensor(value if isinstance(value, DistTensor) else _numbers(value), model) for value in values]


def _numbers(value: Any) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray | np.matrix | np.poly1d) or leaves(value, DistTensor):
        raise NoRule
    array = np.asarray(value)
    if array.dtype.kind not in "biufc" and array.dtype != bfloat16:
        raise NoRule
    return array


def needed_whole(name: str, *tables: Any) -> None:
    """For bins, coefficients and the like. If they are large, the fallback's warning and limit hold."""
    nbytes = sum(x.nbytes for x in leaves(tables, DistTensor) if x.dist_attr.sharded_dims)
    if nbytes > SMALL_BYTES:
        allow_gather(name, nbytes)


def read(value: Any, name: str) -> Any:
    """A value that decides a shape, as a plain array on every rank of the world."""
    if not isinstance(value, DistTensor):
        return value
    needed_whole(name, value)
    return value.numpy(everywhere=True)


def needs_gradient(*values: Any) -> bool:
    return mode.records_grad and any(x.requires_grad for x in leaves(values, DistTensor))


def ask_numpy(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """NumPy's own answer for small stand-ins, which gives its dtype and its checks of the options."""
    try:
        return function(*args, **options)
    except (OverflowError, TypeError, ValueError) as error:
        raise_as_own(error, function.__name__)


def indices_along(x: DistTensor, axis: int, length: int | None = None) -> Any:
    """0, 1, 2 and so on, split as an axis of `x` is."""
    layout = DistAttr(x.mesh, [x.dist_attr.dims_mapping[axis]])
    return arange(x.shape[axis] if length is None else length, x.mesh, layout, device=x.device)


def at(axis: int, key: Any) -> tuple[Any, ...]:
    """The index that applies `key` to one axis."""
    return (*[slice(None)] * axis, key)


def lengths_with(shape: tuple[int, ...], axis: int, *lengths: int) -> tuple[int, ...]:
    """`shape`, with any number of lengths in place of one axis."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


@declare("refuse", "->", raises=True)
def _refuse(found: Array, *, error: type[Exception], message: str) -> Array:
    if found:
        raise error(message)
    return found


def refuse(faults: Any, error: type[Exception], message: str) -> None:
    """Raise on every rank of the mesh if any of `faults` is true."""
    _refuse(reduced(faults.any(), "refuse"), error=error, message=message)
