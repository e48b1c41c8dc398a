"""Where DistTensor's operators and methods, and NumPy's protocols, find their implementations."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

HANDLERS: dict[Any, Callable[..., Any]] = {}
"""By NumPy function or ufunc; or by name, for what NumPy has no function for."""


def implements(*keys: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        HANDLERS.update(dict.fromkeys(keys, function))
        return function

    return register
