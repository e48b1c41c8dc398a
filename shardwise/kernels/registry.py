"""Plain kernels are the reference. A device may have a faster twin, with the same name and arguments.

Twins of the kernels in `reference/NAME.py` live in `cpu/NAME.py` and `cuda/NAME.py`. A twin
returns NotImplemented for arguments that it leaves to the plain kernel.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np

from shardwise.backend.devices import Array, device_of

F = TypeVar("F", bound=Callable[..., Any])

# On the CPU, smaller blocks gain nothing that would repay loading a compiler.
ACCELERATED_FROM_ELEMENTS = 2**15
# Once it is loaded, blocks gain that are so many times smaller.
_SMALLER_ONCE_LOADED = 8
# A second pass over this many elements takes about as long as loading it.
_REPAID_AFTER_ELEMENTS = 2**29
_elements_so_far = 0


@overload
def accelerated(plain: F, /) -> F: ...
@overload
def accelerated(*, work: Callable[..., int]) -> Callable[[F], F]: ...
def accelerated(plain: Any = None, /, *, work: Callable[..., int] | None = None) -> Any:
    """The plain kernel stays reachable as `__wrapped__`.

    `work` counts the elements of a call from its positional arguments; by default, those of the first.
    Unless both give the same bits, it must follow from shapes and dtypes alone, so that replicas agree.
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

    kernel.work = work or np.size  # type: ignore[attr-defined]
    return kernel


def once_repaid(block: Array, *_: Any) -> int:
    """`work` that waits until the compiler is loaded, or plain kernels have lost the time that loading takes.

    Each rank chooses by itself, so the twin must give the plain kernel's very bits.
    """
    global _elements_so_far
    _elements_so_far += block.size
    is_repaid = "numba" in sys.modules or _elements_so_far > _REPAID_AFTER_ELEMENTS
    return block.size * _SMALLER_ONCE_LOADED if is_repaid else 0


def accumulating(kernel: Any, **attrs: Any) -> Callable[[Array, Array, float], None]:
    """`kernel(y, x, factor, out=y)`, for host blocks of one shape. Once chosen, a twin stays."""
    plain, twin = _bound(kernel.__wrapped__, attrs), None

    def accumulate(y: Array, x: Array, factor: float) -> None:
        nonlocal twin
        if twin is None and kernel.work(y) >= ACCELERATED_FROM_ELEMENTS:
            twin = _bound(_twin(kernel.__wrapped__, "cpu"), attrs)
        if twin is None or twin(y, x, factor, out=y) is NotImplemented:
            plain(y, x, factor, out=y)

    return accumulate


def _bound(kernel: Any, attrs: dict[str, Any]) -> Callable[..., Any]:
    return functools.partial(kernel, **attrs) if attrs else kernel


def accelerated_in_float32(plain: F) -> F:
    """For a kernel whose CPU twin has nothing to offer wider dtypes, which thus never load the compiler."""
    return accelerated(work=lambda first, *_: first.size * (first.itemsize <= 4))(plain)


@functools.cache
def _twin(plain: Callable[..., Any], device: str) -> Callable[..., Any] | None:
    name = f"{__package__}.{device}.{plain.__module__.rpartition('.')[2]}"
    if importlib.util.find_spec(name) is None:
        return None
    return getattr(importlib.import_module(name), plain.__name__, None)
