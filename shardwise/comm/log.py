"""The record of what this rank received, and of the line that asked for it."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import ClassVar

import numpy as np

from shardwise.comm.plan import Step

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXAMPLES = _PACKAGE + "examples" + os.sep
_LIBRARIES = (_PACKAGE, os.path.dirname(np.__file__) + os.sep, contextmanager.__code__.co_filename)


@dataclass(frozen=True)
class CommEvent:
    kind: str
    mesh_dims: tuple[str, ...]
    bytes_received: int
    op: str
    source: str
    is_estimate: ClassVar[bool] = False


class Estimate(CommEvent):
    """What a plan expects of an exchange whose size depends on the data."""

    is_estimate = True


class CommLog:
    def __init__(self) -> None:
        self.events: list[CommEvent] = []

    @property
    def counts(self) -> Counter[str]:
        return Counter(event.kind for event in self.events)

    @property
    def bytes_received(self) -> int:
        return sum(event.bytes_received for event in self.events)

    def __str__(self) -> str:
        if not self.events:
            return "no transfers"
        rows = [(e.kind, ",".join(e.mesh_dims), e.op, e.source, f"{e.bytes_received:,}") for e in self.events]
        total = ("total", "", "", "", f"{self.bytes_received:,}")
        return format_table(("kind", "mesh dims", "op", "source", "bytes received"), [*rows, total], right=1)


active_logs: list[CommLog] = []


@contextmanager
def comm_log() -> Iterator[CommLog]:
    """Record this rank's transfers inside the `with` block."""
    log = CommLog()
    active_logs.append(log)
    try:
        yield log
    finally:
        active_logs.remove(log)


def record(step: Step, op: str, source: str | None) -> None:
    event = CommEvent(step.kind, step.mesh_dims, step.bytes_received, op, source or user_source())
    for log in active_logs:
        log.events.append(event)


def user_frame() -> FrameType:
    """The innermost caller that is not shardwise's or NumPy's own code."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        path = frame.f_code.co_filename
        if not path.startswith(_LIBRARIES) or path.startswith(_EXAMPLES):
            break
        frame = frame.f_back
    return frame


made_at: ContextVar[str] = ContextVar("made_at", default="")
"""While an op that was put off runs, the line that called it."""


def user_source() -> str:
    if source := made_at.get():
        return source
    frame = user_frame()
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], right: int = 0) -> str:
    """Aligned columns, of which the last `right` are flush right."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = "<" * (len(widths) - right) + ">" * right
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(line, sides, widths, strict=True)
        ).rstrip()
        for line in lines
    )
