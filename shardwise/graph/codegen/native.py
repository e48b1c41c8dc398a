"""Machine code for loops, through llvmlite and a disk cache that many ranks can fill at once."""

from __future__ import annotations

import ctypes
import hashlib
import os
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.graph.codegen.arithmetic import LIBRARY

_VECTOR_LIBRARY = "libmvec.so.1"
_CHECKSUM_BYTES = 16
_lock = threading.Lock()

# Each row of the table starts with its length in words and its loop.
_DRIVER = """
define void @loop(ptr %table, ptr %call) nounwind {
start:
  br label %test
test:
  %row = phi ptr [%table, %start], [%next, %run]
  %words = load i64, ptr %row
  %done = icmp eq i64 %words, 0
  br i1 %done, label %end, label %run
run:
  %second = getelementptr i64, ptr %row, i64 1
  %function = load ptr, ptr %second
  %rest = getelementptr i64, ptr %row, i64 2
  call void %function(ptr %rest, ptr %call)
  %next = getelementptr i64, ptr %row, i64 %words
  br label %test
end:
  ret void
}
"""


@cache
def vector_functions() -> frozenset[str]:
    """The functions that the C library has in SIMD form: on x86-64, all from glibc 2.35 on."""
    try:
        library = ctypes.CDLL(_VECTOR_LIBRARY)
    except OSError:
        return frozenset()
    return frozenset(name for name in LIBRARY.values() if hasattr(library, _symbol(name, "b", 2)))


def _symbol(name: str, instructions: str, width: int) -> str:
    return f"_ZGV{instructions}N{width}{'vv' if name in ('pow', 'atan2', 'hypot') else 'v'}_{name}"


def vector_function(name: str, dtype: np.dtype, most: int) -> tuple[str, int]:
    """The symbol of the widest form that this processor runs, and its elements."""
    features = _machine()[2].split(",")
    forms = [("e", 64, "+avx512dq"), ("d", 32, "+avx2")]
    letter, size = next(
        ((a, b) for a, b, need in forms if need in features and b <= most * dtype.itemsize), ("b", 16)
    )
    width = size // dtype.itemsize
    return _symbol(name, letter, width) + "f" * (dtype.itemsize == 4), width


@cache
def _machine() -> tuple[Any, Any, str]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if vector_functions():
        llvm.load_library_permanently(_VECTOR_LIBRARY)
    features = llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features, opt=2, jit=True)
    return machine, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine), features


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardwise")
    return Path(os.environ.get("SHARDWISE_CACHE_DIR") or usual)


@cache
def address_of(source: str) -> int:
    """Of the function @loop, compiled for this processor."""
    import llvmlite.binding as llvm

    with _lock:
        machine, engine, features = _machine()
        facts = (source, features, llvm.get_host_cpu_name(), llvm.llvm_version_info)
        name = f"loop_{_checksum(repr(facts).encode()).hex()}"
        path, code = cache_folder() / name, b""
        with suppress(OSError):
            code = path.read_bytes()
        if code[:_CHECKSUM_BYTES] != _checksum(code := code[_CHECKSUM_BYTES:]):
            code = _compile(source.replace("@loop(", f"@{name}("), machine)
            with suppress(OSError):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as staged:
                    staged.write(_checksum(code) + code)
                os.replace(staged.name, path)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine.get_function_address(name)


def _checksum(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_CHECKSUM_BYTES).digest()


def _compile(source: str, machine: Any) -> bytes:
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The loops are vectorized and unrolled already.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


@cache
def driver() -> Any:
    """It runs the loops of a table, given as bytes like the call's words, and lets other threads run."""
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(address_of(_DRIVER))
