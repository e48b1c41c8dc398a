"""Plain kernels are the reference. A device may have a faster twin, with the same name and arguments.

Twins of the kernels in `reference/NAME.py` live in `cpu/NAME.py` and `cuda/NAME.py`. A twin
returns NotImplemented for arguments that it leaves to the plain kernel.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np

from shardwise.backend.devices import device_of

F = TypeVar("F", bound=Callable[..., Any])

# On the CPU, smaller blocks gain nothing that would repay loading a compiler.
ACCELERATED_FROM_ELEMENTS = 2**15


@overload
def accelerated(plain: F, /) -> F: ...
@overload
def accelerated(*, work: Callable[..., int]) -> Callable[[F], F]: ...
def accelerated(plain: Any = None, /, *, work: Callable[..., int] | None = None) -> Any:
    """The plain kernel stays reachable as `__wrapped__`.

    `work` counts the elements of a call from its positional arguments; by default, those of the first.
    It must follow from shapes and dtypes alone, so that replicas agree.
    """
    if plain is None:
        return functools.partial(accelerated, work=work)

    @functools.wraps(plain)
    def kernel(*blocks: Any, **attrs: Any) -> Any:
        first = blocks[0]
        device = "cpu" if type(first) is np.ndarray else device_of(first)
        if (
            device != "cpu"
            or (work(*blocks) if work else getattr(first, "size", 0)) >= ACCELERATED_FROM_ELEMENTS
        ):
            twin = _twin(plain, device)
            if twin is not None and (result := twin(*blocks, **attrs)) is not NotImplemented:
                return result
        return plain(*blocks, **attrs)

    return kernel


def accelerated_in_float32(plain: F) -> F:
    """For a kernel whose CPU twin has nothing to offer wider dtypes, which thus never load the compiler."""
    return accelerated(work=lambda first, *_: first.size * (first.itemsize <= 4))(plain)


@functools.cache
def _twin(plain: Callable[..., Any], device: str) -> Callable[..., Any] | None:
    name = f"{__package__}.{device}.{plain.__module__.rpartition('.')[2]}"
    if importlib.util.find_spec(name) is None:
        return None
    return getattr(importlib.import_module(name), plain.__name__, None)
