"""Where a block lives, and the array module that computes on it."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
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
    """NumPy or CuPy. A request for CuPy also gives the thread this rank's GPU."""
    if device == "cpu":
        return np
    if device != "cuda":
        raise LayoutError(f"device is 'cpu' or 'cuda', not {device!r}")
    cupy, gpu, thread = _start_cupy()
    # CUDA's current device is a setting of each thread.
    if not hasattr(thread, "has_gpu"):
        gpu.use()
        thread.has_gpu = True
    return cupy


@functools.cache
def _start_cupy() -> tuple[Any, Any, threading.local]:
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
    return cupy, cupy.cuda.Device(local_rank() % count), threading.local()


def cupy_major_version() -> int:
    return int(module_for("cuda").__version__.partition(".")[0])


def require_device(device: str, dtype: np.dtype) -> None:
    """Raise unless this rank can keep blocks of `dtype` on `device`."""
    if module_for(device) is np:
        return
    if dtype.char in "gG":
        raise DTypeError(f"GPUs have no {dtype}; convert to a 64-bit float, or use device='cpu'")
    if dtype.kind == "V" and (cupy_major_version() < 14 or np.lib.NumpyVersion(np.__version__) < "2.1.2"):
        raise DTypeError(f"{dtype} on a GPU needs CuPy 14 and NumPy 2.1.2; upgrade them, or use float16")


def require_ufunc(device: str, ufunc: np.ufunc) -> Any:
    """The device's version of a ufunc of NumPy's or SciPy's."""
    if device == "cpu":
        return ufunc
    # SciPy's zeta wraps a ufunc named _zeta.
    name = ufunc.__name__.removeprefix("_")
    found = getattr(module_for(device), name, None)
    found = found or getattr(importlib.import_module("cupyx.scipy.special"), name, None)
    if found is None:
        raise LayoutError(f"CuPy has no {name}; compute it on the host, after x.to('cpu')")
    return found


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
    on_host = array.get()
    for check in deferred_checks:
        check()
    return on_host
