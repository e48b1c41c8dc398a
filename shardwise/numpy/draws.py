"""NumPy's own random numbers for a split array. A rank goes through the whole stream and keeps its part."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardwise.comm.world import rank
from shardwise.layout import Shape
from shardwise.numpy.arrays import Distributed, as_laid_out
from shardwise.ops.placement import split_layout
from shardwise.runtime.distribute import from_local

PIECE = 2**16

Draw = Callable[[int, int], np.ndarray]
"""Given a position in the flattened result and a count, it draws that many."""


class Stream:
    """The elements of a result in C order."""

    def __init__(self, bits: Any, draw: Draw, size: int, dtype: np.dtype) -> None:
        self._bits, self._draw, self._size, self.dtype = bits, draw, size, dtype
        self._drawn, self._left = 0, np.empty(0, dtype)

    def _next_piece(self, wanted: int) -> np.ndarray:
        return self._draw(self._drawn, min(wanted, PIECE))

    def _pieces(self, count: int) -> Iterator[np.ndarray]:
        while count:
            if not self._left.size:
                self._left = self._next_piece(count).reshape(-1)
                self._drawn += self._left.size
            piece, self._left = self._left[:count], self._left[count:]
            count -= piece.size
            yield piece

    def skip(self, count: int) -> None:
        for _ in self._pieces(count):
            pass

    def fill(self, out: np.ndarray) -> None:
        for piece in self._pieces(out.size):
            out[: piece.size], out = piece, out[piece.size :]


class JumpingStream(Stream):
    """For uniform floats from PCG64, of which each takes one word or half of one, and which can jump."""

    def skip(self, count: int) -> None:
        bits, remaining = self._bits, count
        if self.dtype.itemsize == 8:
            # Jumping forgets the unused half of a word.
            half = {name: bits.state[name] for name in ("has_uint32", "uinteger")}
            bits.advance(count)
            bits.state = bits.state | half
            remaining = 0
        elif count > 2:
            remaining -= bits.state["has_uint32"]
            bits.advance(remaining // 2)
            remaining %= 2
        self._drawn += count - remaining
        super().skip(remaining)


class PackedStream(Stream):
    """For integers of under 32 bits. Several come from one word, and a call drops the rest of its last."""

    def _next_piece(self, wanted: int) -> np.ndarray:
        start, count = self._bits.state, min(PIECE, self._size - self._drawn)
        piece = self._draw(self._drawn, count)
        while self._drawn + count < self._size:
            # A piece may end where one more element would start on a new word.
            end, self._bits.state = self._bits.state, start
            longer = self._draw(self._drawn, count + 1)
            if _words(self._bits.state) != _words(end):
                self._bits.state = end
                break
            piece, count = longer, count + 1
        return piece


def _words(state: Any) -> Any:
    return (
        [_words(value) for value in state.values()] if isinstance(state, dict) else np.asarray(state).tolist()
    )


def own_part(stream: Stream, shape: Shape) -> Distributed:
    layout = split_layout(shape)
    box = layout.box(shape, rank())
    axis = next(axis for axis, dims in enumerate(layout.dims_mapping) if dims)
    inner, mine = math.prod(shape[axis + 1 :]), box[axis]
    block = np.empty(list(map(len, box)), stream.dtype)
    for run in block.reshape(math.prod(shape[:axis]), len(mine) * inner):
        stream.skip(mine.start * inner)
        stream.fill(run)
        stream.skip((shape[axis] - mine.stop) * inner)
    del run
    return as_laid_out(from_local(block, layout.mesh, layout, shape=shape))
