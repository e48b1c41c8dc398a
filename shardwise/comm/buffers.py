"""Memory for blocks. Large host buffers are reused, because fresh pages cost more than filling them."""

from __future__ import annotations

import math
import sys
from collections import deque
from typing import Any

import numpy as np

from shardwise.comm.devices import Array, device_of, module_for

POOLED_BYTES = 128 * 1024
# Neighbours on the heap would start a cache line or two apart within their pages. A processor then takes
# loads from one for reads of what it has just stored to the other, which can make a loop 2.5 times slower.
_ALIGNMENT = 1024


Buffer = tuple[np.ndarray, dict[str, Any]]
"""Memory, and the array interface of its aligned part."""


class _Pool:
    """Idle buffers by size. Idle and lent bytes together stay within the most that was ever lent.

    A loop that keeps asking for sizes which were dropped to make room earns a little slack.
    """

    # Not a global: buffers still come back after the interpreter has cleared those.
    IDLE_LIMIT_BYTES = 512 * 1024**2
    SLACK_LIMIT_BYTES = 32 * 1024**2
    REMEMBERED_SIZES = 64

    def __init__(self) -> None:
        self.idle: dict[int, list[Buffer]] = {}
        self.idle_bytes = self.lent_bytes = self.peak_bytes = self.slack_bytes = 0
        self.dropped: deque[int] = deque(maxlen=self.REMEMBERED_SIZES)

    def take(self, nbytes: int) -> Buffer:
        self.lent_bytes += nbytes
        if nbytes in self.idle:
            return self._pop(nbytes)
        self.peak_bytes = max(self.peak_bytes, self.lent_bytes)
        if nbytes in self.dropped and self.slack_bytes + nbytes <= self.SLACK_LIMIT_BYTES:
            self.slack_bytes += nbytes
        while self.idle and self.idle_bytes + self.lent_bytes > self.peak_bytes + self.slack_bytes:
            self.dropped.append(next(iter(self.idle)))
            self._pop(self.dropped[-1])
        memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = -(-memory.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        return memory, {"data": (start, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}

    def give_back(self, nbytes: int, buffer: Buffer) -> None:
        self.lent_bytes -= nbytes
        if self.idle_bytes + nbytes <= self.IDLE_LIMIT_BYTES:
            self.idle.setdefault(nbytes, []).append(buffer)
            self.idle_bytes += nbytes

    def _pop(self, nbytes: int) -> Buffer:
        buffer = self.idle[nbytes].pop()
        if not self.idle[nbytes]:
            del self.idle[nbytes]
        self.idle_bytes -= nbytes
        return buffer


class _Lease:
    """The base object of a pooled array. Its memory goes back when the last view of it dies."""

    __slots__ = ("__array_interface__", "buffer", "nbytes")
    pool = _Pool()

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.buffer = self.pool.take(nbytes)
        self.__array_interface__ = self.buffer[1]

    def __del__(self) -> None:
        if hasattr(self, "buffer"):
            self.pool.give_back(self.nbytes, self.buffer)


def empty(shape: tuple[int, ...], dtype: Any, device: str = "cpu") -> Array:
    if device != "cpu":
        return module_for(device).empty(shape, dtype)
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < POOLED_BYTES:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, np.asarray(_Lease(nbytes)))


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
    pool = _Lease.pool
    pool.idle.clear()
    pool.dropped.clear()
    pool.idle_bytes, pool.slack_bytes, pool.peak_bytes = 0, 0, pool.lent_bytes


_OWNERS = (_Lease, type(None))
_HOLDER = [np.empty(0)]
_SOLE = sys.getrefcount(_HOLDER[0])


def is_exclusive(holder: list[Array], index: int, other_owners: int = 0) -> bool:
    """Whether nothing but the list, and `other_owners` known references, can see `holder[index]`."""
    if sys.getrefcount(holder[index]) != _SOLE + other_owners:
        return False
    flags = holder[index].flags
    if not flags.c_contiguous or not getattr(flags, "writeable", True):
        return False
    base = [holder[index].base]
    if base[0] is None:
        return True
    owns_memory = type(base[0]) is type(holder[index]) and type(base[0].base) in _OWNERS
    return owns_memory and sys.getrefcount(base[0]) == _SOLE + 1
