"""A stand-in for CuPy that computes values, so that the GPU code runs in tests on a machine without one.

Its arrays are NumPy's inside, but refuse to mix with host arrays and to be handed to MPI. CUDA source really
runs, on the CPU (emulator.py). It has all of NumPy's functions and keywords: which of them CuPy has is for
tests/real_cupy to show.
"""

import contextlib
import importlib
import sys
import types

import numpy as np

from tests.strict_cupy import arrays, cublas, emulator, nccl
from tests.strict_cupy.state import gpu

MODELS = {
    "cupy": "numpy",
    "cupy.linalg": "numpy.linalg",
    "cupy.fft": "numpy.fft",
    "cupy.lib.stride_tricks": "numpy.lib.stride_tricks",
    "cupyx.scipy.special": "scipy.special",
}


class CUDARuntimeError(RuntimeError):
    pass


class Device:
    def __init__(self, device=None):
        self.id = gpu.number if device is None else device
        self.pci_bus_id = f"0000:{self.id:02X}:00.0"

    def use(self):
        gpu.thread.number = self.id


class Event:
    def __init__(self, disable_timing=False):
        self.done = False

    def record(self):
        self.done = not gpu.is_stalled


class Stream:
    """Work runs at once on any stream. `gpu.order` notes which stream was made to wait for which."""

    def __init__(self, non_blocking=False):
        self.ptr = id(self)

    def __enter__(self):
        gpu.streams.append(self)

    def __exit__(self, *_):
        assert gpu.streams.pop() is self

    def record(self):
        event = Event()
        event.stream = self
        return event

    def wait_event(self, event):
        gpu.order.append((self.ptr, event.stream.ptr))

    def synchronize(self):
        gpu.synchronize()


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

    for owner, model in MODELS.items():
        for name, member in vars(importlib.import_module(model)).items():
            if name.startswith("_") or isinstance(member, types.ModuleType):
                continue
            if isinstance(member, np.ufunc):
                member = arrays.ufunc(f"{owner}.{name}", member)
            elif callable(member) and not isinstance(member, type):
                member = arrays.function(f"{owner}.{name}", member)
            module(owner, **{name: member})
    stream = Stream()
    stream.ptr = nccl.STREAM
    module("cupy", ndarray=arrays.ndarray, ufunc=arrays.ufunc, RawModule=emulator.RawModule)
    module("cupyx", errstate=_errstate)
    module(
        "cupy.cuda",
        Device=Device,
        Event=Event,
        nccl=nccl,
        cublas=cublas,
        Stream=Stream,
        get_current_stream=lambda: gpu.streams[-1] if gpu.streams else stream,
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


MODULES = _modules()


def install(monkeypatch, **machine):
    """Be CuPy for one test, on a machine with the properties that `state.Gpu` takes."""
    gpu.__init__(**machine)
    MODULES["cupy"].__version__ = gpu.version
    for path, module in MODULES.items():
        monkeypatch.setitem(sys.modules, path, module)
    return gpu
