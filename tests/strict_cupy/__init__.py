"""A stand-in for CuPy, so that the GPU code runs in tests on a machine without one.

Its arrays refuse to mix with host arrays, to convert implicitly and to be handed to MPI. It has only the
functions and keywords that CuPy 13 and 14 share (api.txt), and it counts the times that the host waits. CUDA
source really runs, on the CPU (emulator.py). It says nothing of speed, nor of faults in NVIDIA's libraries.
"""

import contextlib
import importlib
import sys
import types

import numpy as np

from tests.strict_cupy import arrays, cublas, emulator, nccl
from tests.strict_cupy.record_api import MODULES
from tests.strict_cupy.state import gpu


class CUDARuntimeError(RuntimeError):
    pass


class Device:
    def __init__(self, device=None):
        self.id = gpu.number if device is None else device
        self.pci_bus_id = f"0000:{self.id:02X}:00.0"

    def use(self):
        assert 0 <= self.id < gpu.count, "cudaErrorInvalidDevice"
        gpu.number = self.id


def _device_count():
    if not gpu.count:
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return gpu.count


@contextlib.contextmanager
def _errstate(*, linalg):
    before, gpu.linalg_raises = gpu.linalg_raises, linalg == "raise"
    try:
        yield
    finally:
        gpu.linalg_raises = before


def _modules():
    found = {"cupy.cuda.nccl": nccl, "cupy.cuda.cublas": cublas}

    def module(path, **members):
        if path not in found:
            found[path] = types.ModuleType(path)
            found[path].__spec__ = importlib.machinery.ModuleSpec(path, None, is_package=True)
            found[path].__path__ = []
            parent, _, name = path.rpartition(".")
            if parent:
                module(parent, **{name: found[path]})
        vars(found[path]).update(members)

    for path, (kind, *details) in arrays.API.items():
        owner, _, name = path.rpartition(".")
        if (
            owner not in MODULES
            or (member := getattr(importlib.import_module(MODULES[owner]), name, None)) is None
        ):
            continue
        if kind == "ufunc" and isinstance(member, np.ufunc):
            member = arrays.ufunc(member, details)
        elif kind != "same":
            member = arrays.function(name, member, details if kind == "function" else ["*", "out"])
        module(owner, **{name: member})
    stream = types.SimpleNamespace(ptr=nccl.STREAM, synchronize=lambda: gpu.synchronize())
    module("cupy", ndarray=arrays.ndarray, ufunc=arrays.ufunc, RawModule=emulator.RawModule)
    module("cupyx", errstate=_errstate)
    module(
        "cupy.cuda",
        Device=Device,
        nccl=nccl,
        cublas=cublas,
        get_current_stream=lambda: stream,
        get_cublas_handle=lambda: cublas.HANDLE,
        alloc_pinned_memory=lambda size: bytearray(b"\xff" * (size + 7)),
    )
    module(
        "cupy.cuda.runtime",
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=_device_count,
        getDeviceProperties=lambda device: {"name": b"Pretend GPU"},
    )
    return found


_MODULES = _modules()


def install(monkeypatch, **machine):
    """Be CuPy for one test, on a machine with the properties that `state.Gpu` takes."""
    gpu.__init__(**machine)
    _MODULES["cupy"].__version__ = gpu.version
    for path, module in _MODULES.items():
        monkeypatch.setitem(sys.modules, path, module)
    return gpu
