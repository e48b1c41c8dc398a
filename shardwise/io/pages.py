"""Giving each page of a shared file one writer.

A network file system's client writes back whole pages, so two hosts that write different bytes of one page
can undo each other. Here a page belongs to the rank that holds its first byte, and the others send it theirs.
"""

from __future__ import annotations

import struct
from collections import defaultdict

import numpy as np

from shardwise.comm.world import rank
from shardwise.io.agreement import exchanged
from shardwise.io.blocks import cuts_of, replicas_of
from shardwise.io.stored import Piece, StoredArray
from shardwise.layout import TensorSpec

PAGE_BYTES = 64 * 1024
"""The largest page in use, on Arm and POWER, and a multiple of the others."""

_LABEL = struct.Struct("qq")
"""Before each piece in a message: its offset in the file, and its length."""


class Pages:
    """All ranks `add` each array of a file in the file's order, after a header that rank 0 writes."""

    def __init__(self) -> None:
        self._last_owner = 0
        self._outboxes: dict[int, bytearray] = defaultdict(bytearray)

    def add(self, stored: StoredArray, spec: TensorSpec, data: np.ndarray | None) -> list[Piece]:
        """The pieces of this rank's block, if it has one to write, that lie in its own pages."""
        own: list[Piece] = []
        if data is not None and data.size:
            starts = stored.run_offsets(spec.box(rank()))
            owners = self._owners(stored, spec, starts).tolist()
            for start, owner, run in zip(starts.tolist(), owners, data.reshape(len(starts), -1), strict=True):
                head = run[: 0 if owner == rank() else -start % PAGE_BYTES]
                if len(head):
                    self._outboxes[owner] += _LABEL.pack(start, len(head)) + head.tobytes()
                if len(head) < len(run):
                    own.append((start + len(head), run[len(head) :].data))
        if stored.nbytes:
            self._last_owner = int(
                self._owners(stored, spec, np.array([stored.offset + stored.nbytes - 1]))[0]
            )
        return own

    def collect(self) -> list[Piece]:
        """What other ranks hold of this rank's pages."""
        inbox, at = exchanged(self._outboxes, "save"), 0
        pieces: list[Piece] = []
        while at < len(inbox):
            offset, length = _LABEL.unpack_from(inbox, at)
            at += _LABEL.size + length
            pieces.append((offset, inbox[at - length : at]))
        return pieces

    def _owners(self, stored: StoredArray, spec: TensorSpec, offsets: np.ndarray) -> np.ndarray:
        """Of the pages that `offsets` in the array lie in."""
        firsts = offsets - offsets % PAGE_BYTES - stored.offset
        blocks = np.zeros_like(firsts)
        for cuts, stride in zip(cuts_of(spec), stored.strides, strict=True):
            blocks = (
                blocks * (len(cuts) - 1) + np.searchsorted(cuts, firsts // stride % cuts[-1], "right") - 1
            )
        return np.where(firsts < 0, self._last_owner, writers_of(spec)[blocks])


def writers_of(spec: TensorSpec) -> np.ndarray:
    """For each block in row-major order, the first of its replicas."""
    return replicas_of(spec.mesh, spec.attr.sharded_dims)[0]
