"""Memory for blocks. Large host buffers are reused, because fresh pages cost more than filling them."""

from __future__ import annotations

import math
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, device_of, module_for

POOLED_BYTES = 128 * 1024
# Neighbours on the heap would start a cache line or two apart within their pages. A processor then takes
# loads from one for reads of what it has just stored to the other, which can make a loop 2.5 times slower.
_ALIGNMENT = 1024


class _Buffer(np.ndarray):
    """The base of one pooled array at a time. Its own type makes views hold that array, and not this."""

    __slots__ = ("lease", "start")
    lease: weakref.ref[np.ndarray]
    start: int


class _Pool:
    """Idle buffers by size. Idle and lent bytes together stay within the most that was ever lent.

    A loop that keeps asking for sizes which were dropped to make room earns a little slack.
    """

    # Not a global: buffers still come back after the interpreter has cleared those.
    IDLE_LIMIT_BYTES = 512 * 1024**2
    SLACK_LIMIT_BYTES = 32 * 1024**2
    REMEMBERED_SIZES = 64

    def __init__(self) -> None:
        self.idle: dict[int, list[_Buffer]] = {}
        self.idle_bytes = self.lent_bytes = self.peak_bytes = self.slack_bytes = 0
        self.dropped: deque[int] = deque(maxlen=self.REMEMBERED_SIZES)
        self.new_lock()

    def new_lock(self) -> None:
        """Transfers take buffers in another thread, and the garbage collector can return one at any time."""
        self.lock = threading.RLock()

    def lend(self, shape: tuple[int, ...], dtype: Any, nbytes: int) -> np.ndarray:
        """The memory comes back when the array and its views have died."""
        with self.lock:
            buffer = self._pop(nbytes) if nbytes in self.idle else self._new(nbytes)
            self.lent_bytes += nbytes
        array = np.ndarray(shape, dtype, buffer, buffer.start)
        buffer.lease = weakref.ref(array, partial(self._give_back, buffer, nbytes))
        return array

    def _new(self, nbytes: int) -> _Buffer:
        lent_bytes = self.lent_bytes + nbytes
        self.peak_bytes = max(self.peak_bytes, lent_bytes)
        if nbytes in self.dropped and self.slack_bytes + nbytes <= self.SLACK_LIMIT_BYTES:
            self.slack_bytes += nbytes
        while self.idle and self.idle_bytes + lent_bytes > self.peak_bytes + self.slack_bytes:
            self.dropped.append(next(iter(self.idle)))
            self._pop(self.dropped[-1])
        buffer = _Buffer(nbytes + _ALIGNMENT, np.uint8)
        buffer.start = -buffer.ctypes.data % _ALIGNMENT
        return buffer

    def _give_back(self, buffer: _Buffer, nbytes: int, _: Any) -> None:
        with self.lock:
            self.lent_bytes -= nbytes
            if self.idle_bytes + nbytes <= self.IDLE_LIMIT_BYTES:
                self.idle.setdefault(nbytes, []).append(buffer)
                self.idle_bytes += nbytes

    def _pop(self, nbytes: int) -> _Buffer:
        buffer = self.idle[nbytes].pop()
        if not self.idle[nbytes]:
            del self.idle[nbytes]
        self.idle_bytes -= nbytes
        return buffer


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.new_lock)


def empty(shape: tuple[int, ...], dtype: Any, device: str = "cpu") -> Array:
    if device != "cpu":
        return module_for(device).empty(shape, dtype)
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.empty(shape, dtype) if nbytes < POOLED_BYTES else _pool.lend(shape, dtype, nbytes)


def allocator(shape: tuple[int, ...], dtype: np.dtype, device: str) -> Callable[[], Array]:
    """`empty`, for a caller that asks for the same many times."""
    if device != "cpu":
        return partial(empty, shape, dtype, device)
    nbytes = math.prod(shape) * dtype.itemsize
    return (
        partial(np.empty, shape, dtype)
        if nbytes < POOLED_BYTES
        else partial(_pool.lend, shape, dtype, nbytes)
    )


def empty_like(array: Array, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Array:
    """A C-ordered array on the same device."""
    return empty(
        array.shape if shape is None else shape, array.dtype if dtype is None else dtype, device_of(array)
    )


def copy(array: Array, dtype: Any = None) -> Array:
    result = empty_like(array, dtype=dtype)
    result[...] = array
    return result


def contiguous(array: Array, dtype: Any = None) -> Array:
    """The array in C order and as `dtype`; itself if it is so already."""
    return (
        array if array.flags.c_contiguous and (dtype is None or array.dtype == dtype) else copy(array, dtype)
    )


def release_memory() -> None:
    """Return the idle buffers that shardwise keeps for reuse to the operating system."""
    with _pool.lock:
        _pool.idle.clear()
        _pool.dropped.clear()
        _pool.idle_bytes, _pool.slack_bytes, _pool.peak_bytes = 0, 0, _pool.lent_bytes


_OWNERS = (_Buffer, type(None))
_ALLOCATED_BY_CUPY = ("PooledMemory", "Memory", "MemoryAsync", "ManagedMemory")
_HOLDER = [np.empty(0)]
_SOLE = sys.getrefcount(_HOLDER[0])


def is_exclusive(holder: list[Array], index: int, other_owners: int = 0) -> bool:
    """Whether nothing but the list, and `other_owners` known references, can see `holder[index]`."""
    if sys.getrefcount(holder[index]) != _SOLE + other_owners:
        return False
    block = holder[index]
    if type(block.base) is _Buffer:
        return block.flags.carray
    flags, base = block.flags, [block.base]
    if not flags.c_contiguous or not getattr(flags, "writeable", True):
        return False
    if not isinstance(block, np.ndarray) and not _owns_gpu_memory(block):
        return False
    if base[0] is None:
        return True
    owns_memory = type(base[0]) is type(block) and type(base[0].base) in _OWNERS
    return owns_memory and sys.getrefcount(base[0]) == _SOLE + 1


def _owns_gpu_memory(block: Array) -> bool:
    """CuPy sets no `base` on an array from DLPack, `as_strided` or a pointer, so this asks the memory."""
    pointers = [block.data] if block.base is None else [block.data, block.base.data]
    memory = [getattr(pointers[0], "mem", None)]
    distinct = len(set(map(id, pointers)))
    # Each pointer is held by its arrays and as often by the list; the memory, by each pointer.
    holders = _SOLE - 1 + 2 * len(pointers) // distinct
    return (
        type(memory[0]).__name__ in _ALLOCATED_BY_CUPY
        and sys.getrefcount(memory[0]) == _SOLE + distinct
        and all(sys.getrefcount(pointers[at]) == holders for at in range(len(pointers)))
    )
