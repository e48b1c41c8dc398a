"""Where a block lives, and the array module that computes on it."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise.errors import DTypeError, LayoutError

Array = Any
"""A NumPy or CuPy array."""

deferred_checks: list[Callable[[], None]] = []
"""GPU kernels note bad data without stopping the stream. These raise for it before the host sees a value."""


local_rank: Callable[[], int] = int
"""This process's place among the ranks of its host. `comm.world` supplies it."""


def module_for(device: str) -> Any:
    """NumPy or CuPy. The first request for CuPy also gives this rank its GPU."""
    if device == "cpu":
        return np
    if device != "cuda":
        raise LayoutError(f"device is 'cpu' or 'cuda', not {device!r}")
    return _start_cupy()


@functools.cache
def _start_cupy() -> Any:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise LayoutError(
            "device='cuda' needs CuPy, which cannot be imported; install shardwise with the extra [cuda12] "
            "or [cuda13], whichever CUDA version `nvidia-smi` shows, or use device='cpu'"
        ) from error
    try:
        # With no GPU this raises; it never returns 0.
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise LayoutError(
            f"device='cuda' needs a GPU, but CuPy finds none ({error}); check `nvidia-smi` and "
            "CUDA_VISIBLE_DEVICES, ask the scheduler for a GPU, or use device='cpu'"
        ) from error
    # CUDA numbers only the GPUs in CUDA_VISIBLE_DEVICES, so this also suits one GPU handed to each task.
    cupy.cuda.Device(local_rank() % count).use()
    return cupy


def cupy_major_version() -> int:
    return int(_start_cupy().__version__.partition(".")[0])


def require_device(device: str, dtype: np.dtype) -> None:
    """Raise unless this rank can keep blocks of `dtype` on `device`."""
    if module_for(device) is np:
        return
    if dtype.char in "gG":
        raise DTypeError(f"GPUs have no {dtype}; convert to a 64-bit float, or use device='cpu'")
    if dtype.kind == "V" and (cupy_major_version() < 14 or np.lib.NumpyVersion(np.__version__) < "2.1.2"):
        raise DTypeError(f"{dtype} on a GPU needs CuPy 14 and NumPy 2.1.2; upgrade them, or use float16")


def require_ufunc(device: str, ufunc: np.ufunc) -> None:
    """CuPy finds its version of a ufunc by name, in these two modules."""
    if device == "cpu" or hasattr(module_for(device), ufunc.__name__):
        return
    if not hasattr(importlib.import_module("cupyx.scipy.special"), ufunc.__name__):
        raise LayoutError(f"CuPy has no {ufunc.__name__}; compute it on the host, after x.to('cpu')")


def device_of(array: object) -> str:
    if type(array) is np.ndarray:
        return "cpu"
    cupy = sys.modules.get("cupy")
    return "cuda" if cupy is not None and isinstance(array, cupy.ndarray) else "cpu"


def array_module(array: object) -> Any:
    return np if type(array) is np.ndarray else module_for(device_of(array))


def to_device(array: Array, device: str) -> Array:
    """The array on `device`; itself if it is there. "cuda" is this rank's GPU, and no other."""
    if device != "cpu":
        require_device(device, array.dtype)
        return module_for(device).asarray(array)
    if device_of(array) == "cpu":
        return array
    for check in deferred_checks:
        check()
    return array.get()
