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

from shardwise.comm.dtypes import bfloat16

# Products and sums may fuse, but nothing is reordered, and NaN and infinity keep their meaning.
# Loops allocate nothing, so they run without reference counts (`_nrt`).
_OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy", "_nrt": False}

inlined = numba.njit(forceinline=True, **_OPTIONS)
"""For a function that compiled loops call."""


def compiled(loop: Any) -> Callable[..., Any]:
    """Compile `loop` for each kind of arguments that it meets. A bfloat16 array reaches it as uint16."""
    versions: dict[tuple[Any, ...], Callable[..., Any]] = {}

    @functools.wraps(loop)
    def run(*arguments: Any) -> Any:
        plain = [_bits(argument) for argument in arguments]
        kinds = tuple([_kind(argument) for argument in plain])
        if kinds not in versions:
            versions[kinds] = _compile(loop, tuple(map(numba.typeof, plain)))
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
    shared = [Path(__file__).with_name(name).read_bytes() for name in ("jit.py", "lanes.py", "special.py")]
    processor = cpu_target.target_context.codegen().magic_tuple()
    return f"{numba.__version__} {processor} {hashlib.blake2b(b''.join(shared)).hexdigest()}"
