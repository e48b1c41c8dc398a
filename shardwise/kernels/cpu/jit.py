"""Compiling loops with Numba, through a disk cache that many ranks can fill at once."""

from __future__ import annotations

import functools
import hashlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.registry import CPUDispatcher, cpu_target
from numba.extending import register_jitable

from shardwise.backend.dtypes import bfloat16

# Products and sums may fuse, but nothing is reordered, and NaN and infinity keep their meaning.
# Loops allocate nothing, so they run without reference counts (`_nrt`).
_OPTIONS: dict[str, Any] = {
    "fastmath": {"contract"},
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
}

# For functions that compiled loops call: small ones, and those that run long enough to repay a call.
_INNER: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True}
inlined = register_jitable(forceinline=True, **_INNER)
called = register_jitable(**_INNER)

_SHARED_FILES = "jit.py", "simd.py", "special.py", "tiles.py"


class _Loop(CPUDispatcher):
    """Numba picks the version for a call, in C. This only says where a new one comes from."""

    def __init__(self, loop: FunctionType, strided: int) -> None:
        super().__init__(loop, targetoptions={"nopython": True})
        self.strided = strided

    def typeof_pyval(self, value: Any) -> Any:
        """Numba asks once for each kind of argument that it knows, and on every call for bfloat16."""
        if type(value) is tuple:
            return numba.types.BaseTuple.from_types([self.typeof_pyval(part) for part in value])
        if type(value) is np.ndarray and value.dtype == bfloat16:
            flags = value.flags
            return _bits_type(value.ndim, flags.c_contiguous, flags.f_contiguous, flags.writeable)
        return super().typeof_pyval(value)

    def compile(self, given: Any) -> Any:
        types = (*(kind.copy(layout="A") for kind in given[: self.strided]), *given[self.strided :])
        version = _compile(self.py_func, types).overloads[types]
        self.add_overload(version._replace(signature=version.signature.replace(args=given)))
        return version.entry_point


def compiled(loop: Any, *, strided: int = 0) -> Callable[..., Any]:
    """Compile `loop` for each kind of arguments that it meets. A bfloat16 array reaches it as uint16.

    The first `strided` arguments are arrays for which one version serves all strides.
    """
    return _Loop(loop, strided)


@functools.cache
def _bits_type(ndim: int, is_c: bool, is_fortran: bool, is_writeable: bool) -> Any:
    layout: Any = "C" if is_c else "F" if is_fortran else "A"
    return numba.types.Array(numba.uint16, ndim, layout, readonly=not is_writeable)


@functools.cache
def _compile(loop: FunctionType, signature: tuple[Any, ...]) -> Any:
    # Numba numbers the versions of a function in one index file, so two processes that add different ones
    # can mix them up. Under a name of its own, a version's files only ever get one content, atomically.
    version = FunctionType(loop.__code__, loop.__globals__, loop.__name__, None, loop.__closure__)
    digest = hashlib.blake2b(f"{signature} {_environment()}".encode(), digest_size=8).hexdigest()
    version.__qualname__ = f"{loop.__qualname__}_{digest}"
    dispatcher: Any = numba.njit(nogil=True, **_OPTIONS)(version)
    # Either is raised if no cache folder can be written to.
    with suppress(RuntimeError, OSError):
        dispatcher._cache = _Cache(version)
    dispatcher.compile(signature)
    return dispatcher


class _CheckedEntry(CompileResultCacheImpl):
    """Stored with a checksum of its machine code, which would crash the process if it were damaged."""

    def reduce(self, result: Any) -> Any:
        parts = super().reduce(result)
        return parts, zlib.crc32(repr(parts[0]).encode())

    def rebuild(self, context: Any, stored: Any) -> Any:
        parts, checksum = stored
        return super().rebuild(context, parts) if zlib.crc32(repr(parts[0]).encode()) == checksum else None


class _Cache(FunctionCache):
    """A file that cannot be read or written, as after a crash or on a full disk, only costs compiling."""

    _impl_class = _CheckedEntry

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:
            # Saving reads the index first.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, result)


@functools.cache
def _environment() -> str:
    """What shapes the machine code, besides the loop's own file, which Numba watches."""
    shared = [Path(__file__).with_name(name).read_bytes() for name in _SHARED_FILES]
    processor = cpu_target.target_context.codegen().magic_tuple()
    return f"{numba.__version__} {processor} {hashlib.blake2b(b''.join(shared)).hexdigest()}"
