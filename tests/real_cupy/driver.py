"""The real CuPy with no GPU: importing this puts driver.c under it, where CUDA would be.

CuPy checks types, keywords and shapes, and writes its kernels, as it always does. No kernel runs, so computed
values are zeros. Compiling is put off: each distinct kernel is noted in a folder, for test_compile.py.
"""

import contextlib
import ctypes
import hashlib
import importlib
import importlib.util
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from cuda import pathfinder

# CuPy reads the address of each CUDA function from these modules when it is imported.
BINDINGS = ["cuda.bindings.cyruntime", "cuda.bindings.cydriver"]
BINDINGS += [f"nvmath.bindings.cy{name}" for name in ("cublas", "cusolver", "cusolverDn")]
PACKAGES = Path(importlib.util.find_spec("cupy").origin).parents[1]
# All processes of a test run share it.
if "SHARDWISE_TEST_KERNELS" not in os.environ:
    _scratch = tempfile.TemporaryDirectory()
    os.environ["SHARDWISE_TEST_KERNELS"] = _scratch.name
KERNELS = Path(os.environ["SHARDWISE_TEST_KERNELS"])


def _build():
    """CuPy links cuFFT directly, so the library also goes by that name, and has its functions."""
    (extension,) = PACKAGES.glob("cupy/cuda/cufft.*.so")
    names = set(re.findall(rb"\0(cufft[A-Z]\w+)(?=\0)", extension.read_bytes()))
    source = Path(__file__).with_name("driver.c").read_text()
    source += "".join(
        f"int {name.decode()}() {{ return 0; }}\n" for name in names if name.decode() not in source
    )
    with tempfile.TemporaryDirectory() as folder:
        # The wheel lacks the compiler's own headers, which only define these marks.
        Path(folder, "crt").mkdir()
        marks = [
            "__host__",
            "__device__",
            "__device_builtin__",
            "__cudart_builtin__",
            "CUDARTAPI",
            "CUDART_CB",
        ]
        defines = (
            "".join(f"#define {mark}\n" for mark in marks)
            + "#define __align__(n)\n#define __builtin_align__(n)\n"
        )
        Path(folder, "crt/host_defines.h").write_text(defines)
        flags = ["-shared", "-fPIC", "-w", "-Wl,-soname,libcufft.so.11,--default-symver"]
        flags += [f"-I{folder}", f"-I{PACKAGES}/nvidia/cuda_runtime/include"]
        subprocess.run(
            ["gcc", *flags, "-xc", "-", "-o", f"{folder}/dry.so"], input=source, text=True, check=True
        )
        return ctypes.CDLL(f"{folder}/dry.so")


def _replace_cuda():
    set_address = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
        ("PyCapsule_SetPointer", ctypes.pythonapi)
    )
    for module in BINDINGS:
        for name, capsule in importlib.import_module(module).__pyx_capi__.items():
            function = getattr(library, f"dry_{name.removesuffix('_v2')}", library.dry_other)
            set_address(capsule, ctypes.cast(function, ctypes.c_void_p))
    load = pathfinder.load_nvidia_dynamic_lib
    pathfinder.load_nvidia_dynamic_lib = lambda name: load(name) if name == "nvrtc" else None


def _put_off(source, options=(), *, name_expressions=None, **how):
    for name in name_expressions or [None]:
        path = KERNELS / hashlib.sha256(repr((source, name, options)).encode()).hexdigest()
        note = {"source": source, "name": name, "options": options, "how": how}
        with contextlib.suppress(FileExistsError), path.open("x") as file:
            json.dump({**note, "test": os.environ.get("PYTEST_CURRENT_TEST")}, file)
    module = cupy.cuda.function.Module()
    module.load(b"nothing")
    module._set_mapping({name: name for name in name_expressions or ()})
    return module


def count(name):
    """The "launches" or "host_waits" so far."""
    return ctypes.c_long.in_dll(library, name).value


library = _build()
_replace_cuda()
# CUB and Thrust come compiled, with a CUDA runtime of their own inside.
os.environ["CUPY_ACCELERATORS"] = ""

import cupy  # noqa: E402
from cupy_backends.cuda.libs import cublas, cusolver  # noqa: E402

for _name in ("sort", "argsort", "lexsort"):
    setattr(cupy.cuda.thrust, _name, lambda *_, **__: None)
for _name in filter(re.compile(".*_bufferSize").fullmatch, dir(cusolver)):
    # The newer functions ask for room on the host too.
    setattr(cusolver, _name, lambda *_, room=(1, 1) if _name[0] == "x" else 1: room)
for _kind in "sdcz":
    # CuPy reads its status from host memory that nothing has written.
    setattr(cublas, f"{_kind}getrsBatched", lambda *given: ctypes.memset(given[-2], 0, 4))
compile_now, cupy.cuda.compiler._compile_module_with_cache = (
    cupy.cuda.compiler._compile_module_with_cache,
    _put_off,
)
# Memory from a pool would hold old values in place of zeros.
cupy.cuda.set_allocator(None)
