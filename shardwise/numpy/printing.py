"""NumPy's text for a distributed array, from only the elements that it shows."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise.numpy.arrays import Distributed, Scalar
from shardwise.numpy.dispatch import overrides


def _corners(a: Distributed, edge: int) -> np.ndarray:
    """Each long axis is cut down to its two ends, with one element between them that NumPy leaves out."""
    shown = np.zeros([min(length, 2 * edge + 1) for length in a.shape], a.dtype)
    ends = [[slice(edge), slice(-edge, None)] if length > 2 * edge else [slice(None)] for length in a.shape]
    for corner in itertools.product(*ends):
        shown[corner] = a[corner].numpy()
    return shown


def text(a: Distributed, function: Callable[..., str], *args: Any, **options: Any) -> str:
    given: Any = np.get_printoptions() | {name: x for name, x in options.items() if x is not None}
    if a.size <= given["threshold"] or not a.ndim or not given["edgeitems"]:
        return function(a.numpy(), *args, **options)
    # `repr` takes the name and the shape from the array's class.
    stand_in = type("array", (np.ndarray,), {"shape": a.shape})
    shown: Any = _corners(a, given["edgeitems"]).view(stand_in)
    options.pop("threshold", None)
    with np.printoptions(threshold=0):
        return function(shown, *args, **options)


def _printing(function: Callable[..., str]) -> None:
    def override(a: Any, *args: Any, **options: Any) -> Any:
        if type(a) is Distributed:
            return text(a, function, *args, **options)
        return function(np.asarray(a), *args, **options) if type(a) is Scalar else NotImplemented

    overrides(function)(override)


for _function in (np.array2string, np.array_repr, np.array_str):
    _printing(_function)
