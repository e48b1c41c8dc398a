"""Where NumPy's protocols, and the methods named after its functions, find their implementations."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

HANDLERS: dict[Any, Callable[..., Any]] = {}
"""By NumPy function, by ufunc, or by a ufunc and one of its methods."""


def implements(*keys: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        HANDLERS.update(dict.fromkeys(keys, function))
        return function

    return register
