"""A C-ordered array inside a file, of which a rank reads or writes one box."""

from __future__ import annotations

import itertools
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, to_device
from shardwise.io.errors import FormatError
from shardwise.layout import Box, Shape

CHECKED_BYTES = 64 * 1024
"""A checksum covers this much, so a rank can verify its part without reading the rest."""

Piece = tuple[int, bytes | memoryview]
"""Bytes, and their offset in a file."""

_WINDOW_BYTES = 1024**2
_PAGE_BYTES = 4096


def host_bytes(block: Array) -> np.ndarray:
    """In C order; a view, unless the block is strided or on a device."""
    return to_device(buffers.contiguous(block), "cpu").reshape(-1).view(np.uint8)


def checksums(data: np.ndarray) -> str:
    """Eight hexadecimal digits of CRC-32 for each `CHECKED_BYTES`."""
    starts = range(0, len(data), CHECKED_BYTES)
    return "".join([f"{zlib.crc32(data[start : start + CHECKED_BYTES].data):08x}" for start in starts])


def checksums_length(nbytes: int) -> int:
    return 8 * -(-nbytes // CHECKED_BYTES)


def write_at(path: Path, pieces: Sequence[Piece]) -> None:
    """Write each piece at its offset in a file that exists, and that other ranks may be writing too."""
    # Were it open for reading too, a client of NFS would fetch each page before writing to it.
    with open(os.open(path, os.O_WRONLY), "wb") as file:
        for offset, data in pieces:
            file.seek(offset)
            file.write(data)


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def staging_path(path: Path) -> Path:
    """Where `path` is built before it takes its name."""
    return path.with_name(f".{path.name}.saving")


def publish(staged: Path, path: Path) -> None:
    os.replace(staged, path)
    sync(path.parent)


def replace_file(path: Path, data: bytes) -> None:
    """After a kill, the file is the old one or the new one."""
    staged = staging_path(path)
    staged.write_bytes(data)
    sync(staged)
    publish(staged, path)


@dataclass(frozen=True)
class StoredArray:
    path: Path
    offset: int
    shape: Shape
    dtype: np.dtype
    checksums: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(self.shape))]

    def verify(self, box: Box) -> None:
        """The header was checked against the file's size when it was read."""

    def read(self, box: Box, out: Array) -> None:
        """Fill `out` with the elements in `box`, through a small buffer."""
        if not out.size:
            return
        strides = self.strides
        buffer = np.empty(min(self.nbytes, _WINDOW_BYTES + 2 * CHECKED_BYTES), np.uint8)
        with open(self.path, "rb", buffering=0) as file:
            for corner, where in self._windows(box):
                part = out[(*where, ...)]
                start = _dot(corner, strides)
                data = self._fetch(file, start, start + self._span(part.shape), buffer)
                part[...] = np.ndarray(part.shape, self.dtype, data.data, strides=strides)

    def run_offsets(self, box: Box) -> np.ndarray:
        """Where in the file each unbroken run of the box's bytes starts. The runs have one length."""
        last_cut = max((axis for axis, held in enumerate(box) if len(held) < self.shape[axis]), default=0)
        corners = np.ix_(*box[:last_cut], *(held[:1] for held in box[last_cut:]))
        return np.ravel(self.offset + sum(at * step for at, step in zip(corners, self.strides, strict=True)))

    def _span(self, lengths: Sequence[int]) -> int:
        """The bytes from the first element to the last of a box over the last `len(lengths)` axes."""
        strides = self.strides[len(self.shape) - len(lengths) :]
        return _dot([length - 1 for length in lengths], strides) + self.dtype.itemsize

    def _windows(self, box: Box) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
        """Cut the box into pieces that fit the buffer and skip wide gaps: each one's corner and slices."""
        widest_gap = _PAGE_BYTES if self.checksums is None else CHECKED_BYTES
        lengths = [1] * len(box)
        for axis, stride in reversed(list(enumerate(self.strides))):
            if stride - self._span(lengths[axis + 1 :]) > widest_gap:
                break
            lengths[axis] = max(1, min(len(box[axis]), _WINDOW_BYTES // stride))
            if lengths[axis] < len(box[axis]):
                break
        for corner in itertools.product(*(held[::step] for held, step in zip(box, lengths, strict=True))):
            starts = (at - held.start for at, held in zip(corner, box, strict=True))
            yield corner, tuple(slice(at, at + length) for at, length in zip(starts, lengths, strict=True))

    def _fetch(self, file: BinaryIO, start: int, stop: int, buffer: np.ndarray) -> np.ndarray:
        unit = 1 if self.checksums is None else CHECKED_BYTES
        first, last = start // unit * unit, min(-(-stop // unit) * unit, self.nbytes)
        data = buffer[: last - first]
        if os.preadv(file.fileno(), [data.data], self.offset + first) != len(data):
            raise FormatError(f"{self.path.name} is truncated; copy or download it again")
        if self.checksums is not None and not self.checksums.startswith(
            checksums(data), checksums_length(first)
        ):
            raise FormatError(
                f"{self.path.name} is corrupt: the data after byte {self.offset + first} does not match its "
                "checksum; restore the file from a copy"
            )
        return data[start - first :]


def _dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(at * stride for at, stride in zip(index, strides, strict=True))
