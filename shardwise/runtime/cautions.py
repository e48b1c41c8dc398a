"""Warnings that come once for each line of the user's program."""

from __future__ import annotations

import sysconfig
import warnings
from types import FrameType
from typing import Any, NamedTuple

from shardwise.comm.log import user_frame

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))

_warned: dict[Any, Any] = {}


class Line(NamedTuple):
    path: str
    number: int
    module: str

    @classmethod
    def of(cls, frame: FrameType) -> Line:
        return cls(frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<unknown>"))


def warn_once(text: str, category: type[Warning], line: Line) -> None:
    """Python's own count starts anew whenever a library touches the filters, which many do in each call."""
    filters = warnings.filters
    if (last := _warned.get((category, line))) is not None:
        # A test that opens filters of its own expects to see the warning.
        insists = any(entry[0] in ("always", "error") and issubclass(category, entry[2]) for entry in filters)
        if last is filters or not insists:
            return
    warnings.warn_explicit(text, category, *line)
    _warned[category, line] = filters


def library_call() -> tuple[Line, str | None]:
    """The user's line, and the function of an installed library, such as SciPy, that it is calling."""
    frame: FrameType | None = user_frame()
    name = None
    while frame is not None and frame.f_code.co_filename.startswith(_INSTALLED):
        if name is None or not frame.f_code.co_name.endswith(("wrapper", "wrapped")):
            name = f"{frame.f_globals.get('__name__', '').partition('.')[0]}'s {frame.f_code.co_name}"
        frame = frame.f_back
    return (Line.of(user_frame()), None) if frame is None else (Line.of(frame), name)
