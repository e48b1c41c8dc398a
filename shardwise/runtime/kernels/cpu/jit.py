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


def compiled(loop: Any, *, strided: int = 0, fuses: bool = True) -> Callable[..., Any]:
    """Compile `loop` for each kind of arguments that it meets. A bfloat16 array reaches it as uint16.

    The first `strided` arguments are arrays for which one version serves all strides. Unless it `fuses`,
    a product is rounded before it is added.
    """
    versions: dict[tuple[Any, ...], Callable[..., Any]] = {}

    @functools.wraps(loop)
    def run(*arguments: Any) -> Any:
        kinds = _kinds(arguments)
        if (version := versions.get(kinds)) is None:
            version = versions[kinds] = _version_for(loop, arguments, strided, fuses)
        return version(*arguments)

    return run


def _version_for(
    loop: FunctionType, arguments: tuple[Any, ...], strided: int, fuses: bool
) -> Callable[..., Any]:
    plain = _bits(arguments)
    types = [numba.typeof(argument) for argument in plain]
    types[:strided] = [kind.copy(layout="A") for kind in types[:strided]]
    # The machine code itself: Numba's dispatcher would only work the types out again.
    entry = _compile(loop, tuple(types), fuses).get_overload(tuple(types))
    return entry if _kinds(plain) == _kinds(arguments) else lambda *given: entry(*_bits(given))


def _bits(argument: Any) -> Any:
    if type(argument) is np.ndarray:
        return argument.view(np.uint16) if argument.dtype == bfloat16 else argument
    return tuple(map(_bits, argument)) if type(argument) is tuple else argument


def _kinds(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    kinds: list[Any] = []
    for argument in arguments:
        if (kind := type(argument)) is np.ndarray:
            kinds.append((argument.dtype, argument.ndim, argument.flags.num))
        else:
            kinds.append(_kinds(argument) if kind is tuple else kind)
    return tuple(kinds)


@functools.cache
def _compile(loop: FunctionType, signature: tuple[Any, ...], fuses: bool) -> Any:
    # Numba numbers the versions of a function in one index file, so two processes that add different ones
    # can mix them up. Under a name of its own, a version's files only ever get one content, atomically.
    version = FunctionType(loop.__code__, loop.__globals__, loop.__name__, None, loop.__closure__)
    digest = hashlib.blake2b(f"{signature} {_environment()}".encode(), digest_size=8).hexdigest()
    version.__qualname__ = f"{loop.__qualname__}_{digest}"
    options = _OPTIONS if fuses else {**_OPTIONS, "fastmath": False}
    try:
        return numba.njit(signature, cache=True, nogil=True, **options)(version)
    except (RuntimeError, OSError):
        # No cache folder can be written to.
        return numba.njit(signature, nogil=True, **options)(version)


@functools.cache
def _environment() -> str:
    """What shapes the machine code, besides the loop's own file, which Numba watches."""
    shared = [Path(__file__).with_name(name).read_bytes() for name in _SHARED_FILES]
    processor = cpu_target.target_context.codegen().magic_tuple()
    return f"{numba.__version__} {processor} {hashlib.blake2b(b''.join(shared)).hexdigest()}"
