"""Plain kernels are the reference. A device may have a faster twin, with the same name and arguments.

Twins of the kernels in `kernels/NAME.py` live in `kernels/cpu/NAME.py` and `kernels/cuda/NAME.py`. A twin
returns NotImplemented for arguments that it leaves to the plain kernel.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, TypeVar, cast

from shardwise.comm.devices import device_of

F = TypeVar("F", bound=Callable[..., Any])

# On the CPU, smaller blocks gain nothing that would repay loading a compiler.
TUNED_FROM_ELEMENTS = 2**15


def tunable(plain: F) -> F:
    """The plain kernel stays reachable as `__wrapped__`."""

    @functools.wraps(plain)
    def kernel(first: Any, /, *blocks: Any, **attrs: Any) -> Any:
        device = device_of(first)
        if device != "cpu" or getattr(first, "size", 0) >= TUNED_FROM_ELEMENTS:
            twin = _twin(plain, device)
            if twin is not None and (result := twin(first, *blocks, **attrs)) is not NotImplemented:
                return result
        return plain(first, *blocks, **attrs)

    return cast(F, kernel)


@functools.cache
def _twin(plain: Callable[..., Any], device: str) -> Callable[..., Any] | None:
    package, _, family = plain.__module__.rpartition(".")
    names = (f"{package}.{device}", f"{package}.{device}.{family}")
    if not all(importlib.util.find_spec(name) for name in names):
        return None
    return getattr(importlib.import_module(names[1]), plain.__name__, None)
