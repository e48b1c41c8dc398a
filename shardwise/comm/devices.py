"""Where a block lives, and the array module that computes on it."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np

from shardwise.errors import LayoutError

Array = Any
"""A NumPy or CuPy array."""


def module_for(device: str) -> Any:
    if device == "cpu":
        return np
    if device != "cuda":
        raise LayoutError(f"device is 'cpu' or 'cuda', not {device!r}")
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise LayoutError(
            "device='cuda' needs CuPy: install shardwise with the extra [cuda12] or [cuda13]"
        ) from error


def device_of(array: object) -> str:
    if type(array) is np.ndarray:
        return "cpu"
    cupy = sys.modules.get("cupy")
    return "cuda" if cupy is not None and isinstance(array, cupy.ndarray) else "cpu"


def array_module(array: object) -> Any:
    return np if type(array) is np.ndarray else module_for(device_of(array))


def to_device(array: Array, device: str) -> Array:
    """The array on `device`; itself if it is there."""
    if device_of(array) == device:
        return array
    return array.get() if device == "cpu" else module_for(device).asarray(array)
