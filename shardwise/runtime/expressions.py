"""Where in the caller's expression a result goes next: in `x * y + z`, that of `x * y` goes to the `+`."""

from __future__ import annotations

import opcode
import sys
from itertools import islice
from types import CodeType, FrameType
from typing import Any

LARGE_BYTES = 256 * 1024
"""Smaller tensors do not repay a look at the expression."""

Instruction = tuple[CodeType, int]

_OPERATOR, _UNPACK = opcode.opmap["BINARY_OP"], opcode.opmap["UNPACK_SEQUENCE"]
_KNOWN_LIMIT = 4096

# By the code's identity, because its hash is slow. An entry keeps the code alive.
_known: dict[tuple[int, int], tuple[CodeType, Instruction | None]] = {}


class _Probe:
    def __add__(self, other: Any) -> int:
        return sys.getrefcount(self)


UNNAMED = _Probe() + None
"""What `sys.getrefcount` gives in an operator's method, for an operand that nothing else refers to."""


def next_operator(frame: FrameType) -> Instruction | None:
    """The binary operator that has what `frame` is computing as an operand, if there is one."""
    code = frame.f_code
    key = (id(code), frame.f_lasti)
    if (entry := _known.get(key)) is None:
        if len(_known) >= _KNOWN_LIMIT:
            _known.clear()
        reader = _enclosing(code, frame.f_lasti)
        entry = _known[key] = code, (code, reader) if reader and code.co_code[reader] == _OPERATOR else None
    return entry[1]


def is_unpacking(frame: FrameType, count: int) -> bool:
    """Whether `frame` is assigning to `count` names at once, as in `q, k, v = qkv`."""
    return tuple(frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]) == (_UNPACK, count)


def _enclosing(code: CodeType, offset: int) -> int | None:
    """The next instruction whose source text contains that of this one."""
    # A position is (first line, last line, first column, last column), for each two bytes of code.
    positions: Any = islice(code.co_positions(), offset // 2, None)
    part = next(positions)
    if None in part:
        return None
    for distance, whole in enumerate(positions, 1):
        if whole != part and None not in whole and whole[::2] <= part[::2] and part[1::2] <= whole[1::2]:
            return offset + 2 * distance
    return None
