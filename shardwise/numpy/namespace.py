"""Filling a module with all the names of one of NumPy's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from shardwise.numpy import methods  # noqa: F401  (It attaches them, and loads every override.)
from shardwise.numpy.arrays import Distributed
from shardwise.numpy.creation import zeros
from shardwise.numpy.dispatch import call_function


def _ours(function: Any) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def call(*args: Any, **options: Any) -> Any:
        return call_function(function, args, options)

    return call


def mirror(module: ModuleType, names: dict[str, Any]) -> None:
    """Add the module's functions to `names`. The rest, ufuncs included, is served as it is."""
    for name in module.__all__:
        value = vars(module).get(name)
        is_function = (
            callable(value) and hasattr(value, "__name__") and not isinstance(value, type | np.ufunc)
        )
        if is_function and name not in names:
            names[name] = _ours(value)
            names[name].__module__, names[name].__qualname__ = names["__name__"], name

    def attribute(name: str) -> Any:
        if name in ("__path__", "__file__"):
            raise AttributeError(name)
        return getattr(module, name)

    names |= {"__all__": list(module.__all__), "__getattr__": attribute, "__dir__": lambda: dir(module)}


class _AnyArray(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return (
            isinstance(value, np.ndarray | Distributed)
            if cls is ndarray
            else super().__instancecheck__(value)
        )


class ndarray(np.ndarray, metaclass=_AnyArray):
    """For `isinstance`, every array is one of these."""

    def __new__(cls, shape: Any, dtype: Any = float, *args: Any, **options: Any) -> Any:
        if cls is ndarray and not args and set(options) <= {"order"}:
            return zeros(shape, dtype, **options)
        return super().__new__(np.ndarray if cls is ndarray else cls, shape, dtype, *args, **options)
