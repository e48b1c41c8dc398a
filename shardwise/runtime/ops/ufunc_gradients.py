"""The gradients of ufuncs, a function for each input.

A function's parameters name what it needs of the output's gradient `g`, the inputs `x` and `y` and the
output `out`. Only that much is kept for the backward pass.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

GRADIENTS: dict[str, tuple[Callable[..., Any], ...]] = {
    "add": (lambda g: g, lambda g: g),
    "subtract": (lambda g: g, lambda g: -g),
    "multiply": (lambda g, y: g * y, lambda g, x: g * x),
    "divide": (lambda g, y: g / y, lambda g, y, out: g * (-out / y)),
    "negative": (lambda g: -g,),
    "positive": (lambda g: g,),
    "exp": (lambda g, out: g * out,),
    "log": (lambda g, x: g / x,),
    "sqrt": (lambda g, out: g * (0.5 / out),),
    "square": (lambda g, x: g * (2 * x),),
    "tanh": (lambda g, out: g * (1 - out * out),),
    "power": (lambda g, x, y: g * (y * x ** (y - 1)), lambda g, x, out: g * (out * np.log(x))),
}

_SAVED_AS: dict[str, int | str] = {"x": 0, "y": 1, "out": "out"}


def gradient_of(ufunc: np.ufunc) -> tuple[Callable[..., Any] | None, tuple[int | str, ...]]:
    """The `gradient` and `saves` of a ufunc's op."""
    functions = GRADIENTS.get(ufunc.__name__)
    if functions is None:
        return None, ()
    needs = [tuple(inspect.signature(function).parameters) for function in functions]

    def gradient(g: Any, out: Any, x: Any, y: Any = None, **_: Any) -> list[Any]:
        known = {"g": g, "out": out, "x": x, "y": y}
        return [
            partial(f, *[known[name] for name in names]) for f, names in zip(functions, needs, strict=True)
        ]

    return gradient, tuple({_SAVED_AS[name] for names in needs for name in names if name != "g"})
