"""Remembering what follows from specs and plain options."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from shardwise.layout import TensorSpec

F = TypeVar("F", bound=Callable[..., Any])

CACHED_RESULTS = 1024
_EXACT = frozenset({int, str, type(None), type(...), range, TensorSpec})


def frozen(value: Any) -> Any:
    """A key that tells apart what `==` does not: 1, 1.0 and True; 0.0 and -0.0.

    Raises TypeError for anything but plain data.
    """
    kind = type(value)
    if kind in _EXACT:
        return value
    if kind is tuple or kind is list:
        key: Any = [kind]
        for item in value:
            key.append(item if type(item) in _EXACT else frozen(item))
        return tuple(key)
    if kind is slice:
        start, stop, step = value.start, value.stop, value.step
        if type(start) in _EXACT and type(stop) in _EXACT and type(step) in _EXACT:
            return slice, start, stop, step
        return slice, frozen([start, stop, step])
    if isinstance(value, np.generic):
        return kind, value.tobytes()
    if kind is bool or kind is float or kind is complex:
        return kind, repr(value)
    raise TypeError(kind)


def memoized(function: F) -> F:
    """For the part of a handler that works out, from specs and the user's arguments, which ops to call."""
    known: dict[Hashable, Any] = {}

    @functools.wraps(function)
    def remembering(*arguments: Any) -> Any:
        try:
            return known[key := frozen(arguments)]
        except KeyError:
            pass
        except TypeError:
            key = None
        result = function(*arguments)
        if key is not None:
            if len(known) >= CACHED_RESULTS:
                known.clear()
            known[key] = result
        return result

    return remembering  # type: ignore[return-value]
