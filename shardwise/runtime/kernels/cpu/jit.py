"""Compiling loops with Numba, through a disk cache that many ranks can fill at once."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from shardwise.comm.dtypes import bfloat16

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

_SHARED_FILES = "jit.py", "lanes.py", "special.py", "tiles.py"


def compiled(loop: Any, *, strided: int = 0) -> Callable[..., Any]:
    """Compile `loop` for each kind of arguments that it meets. A bfloat16 array reaches it as uint16.

    The first `strided` arguments are arrays for which one version serves all strides.
    """
    versions: dict[tuple[Any, ...], Callable[..., Any]] = {}

    @functools.wraps(loop)
    def run(*arguments: Any) -> Any:
        plain = [_bits(argument) for argument in arguments]
        kinds = tuple([_kind(argument) for argument in plain])
        if kinds not in versions:
            types = [numba.typeof(argument) for argument in plain]
            types[:strided] = [kind.copy(layout="A") for kind in types[:strided]]
            versions[kinds] = _compile(loop, tuple(types))
        return versions[kinds](*plain)

    return run


def _bits(argument: Any) -> Any:
    if type(argument) is np.ndarray:
        return argument.view(np.uint16) if argument.dtype == bfloat16 else argument
    return tuple(map(_bits, argument)) if type(argument) is tuple else argument


def _kind(argument: Any) -> Any:
    if type(argument) is np.ndarray:
        return argument.dtype, argument.ndim, argument.flags.num
    return tuple(map(_kind, argument)) if type(argument) is tuple else type(argument)


@functools.cache
def _compile(loop: FunctionType, signature: tuple[Any, ...]) -> Callable[..., Any]:
    # Numba numbers the versions of a function in one index file, so two processes that add different ones
    # can mix them up. Under a name of its own, a version's files only ever get one content, atomically.
    version = FunctionType(loop.__code__, loop.__globals__, loop.__name__, None, loop.__closure__)
    digest = hashlib.blake2b(f"{signature} {_environment()}".encode(), digest_size=8).hexdigest()
    version.__qualname__ = f"{loop.__qualname__}_{digest}"
    try:
        return numba.njit(signature, cache=True, nogil=True, **_OPTIONS)(version)
    except (RuntimeError, OSError):
        # No cache folder can be written to.
        return numba.njit(signature, nogil=True, **_OPTIONS)(version)


@functools.cache
def _environment() -> str:
    """What shapes the machine code, besides the loop's own file, which Numba watches."""
    shared = [Path(__file__).with_name(name).read_bytes() for name in _SHARED_FILES]
    processor = cpu_target.target_context.codegen().magic_tuple()
    return f"{numba.__version__} {processor} {hashlib.blake2b(b''.join(shared)).hexdigest()}"
