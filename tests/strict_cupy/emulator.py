"""cupy.RawModule for the CPU: g++ compiles the CUDA source, and fibers stand for a block's threads."""

import ctypes
import fcntl
import functools
import hashlib
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.strict_cupy.arrays import ndarray
from tests.strict_cupy.state import gpu

NATIVE = Path(__file__).with_name("native")
BUILT = Path(__file__).parents[2] / "build" / "emulated_cuda"
# A misaligned wide load is a fault on a GPU, so it is one here.
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
_KINDS = {"b": 100, "i": 200, "u": 200, "f": 300, "V": 400}
_POINTER = 1000


@functools.cache
def _library(source, *flags):
    if not shutil.which("g++"):
        pytest.skip("running CUDA source on the CPU needs g++")
    digest = hashlib.sha256(repr((source, FLAGS, flags, (NATIVE / "cuda_fp16.h").read_text())).encode())
    path = BUILT / f"{digest.hexdigest()[:24]}.so"
    BUILT.mkdir(parents=True, exist_ok=True)
    # Ranks ask for the same kernel at the same time.
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            command = [
                "g++",
                *FLAGS,
                f"-I{NATIVE}",
                "-xc++",
                "-",
                "-xnone",
                *flags,
                "-o",
                path.with_suffix(".new"),
            ]
            subprocess.run(command, input=source, text=True, check=True)
            path.with_suffix(".new").rename(path)
    return ctypes.CDLL(str(path))


class RawModule:
    def __init__(self, *, code, options=(), name_expressions=None):
        self.code, self.names = code, name_expressions

    def get_function(self, name):
        assert name in self.names
        fibers = _library((NATIVE / "fibers.cpp").read_text(), "-O1")
        source = f"#include <cuda_fp16.h>\n{self.code}\nEXPORT({name})"
        library = _library(source, fibers._name, "-nodefaultlibs", "-lm", "-lgcc")
        library.parameters.restype, library.launch.restype = ctypes.POINTER(ctypes.c_int), ctypes.c_char_p
        return functools.partial(_launch, library, name)


def _launch(library, name, grid, block, args):
    values, codes = [], library.parameters()
    for at, argument in enumerate(args):
        code = _KINDS.get(argument.dtype.kind, 0) + argument.dtype.itemsize
        if isinstance(argument, ndarray):
            assert argument.flags.c_contiguous, f"argument {at} of {name} is strided"
            code, argument = _POINTER + code, np.uintp(argument.data.ptr)
        elif type(argument) is np.uintp and not argument:
            code = max(codes[at], _POINTER)
        assert isinstance(argument, np.generic) and code == codes[at], (
            f"argument {at} of {name} has the wrong type"
        )
        values.append(np.array(argument))
    assert codes[len(args)] == 0, f"too few arguments for {name}"
    pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    problem = library.launch(*grid, *block, pointers)
    assert problem is None, f"{name}: {problem}"
    gpu.calls[name.partition("<")[0]] += 1
    gpu.busy = True
