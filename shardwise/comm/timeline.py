"""What this rank did and when, while a profile is being taken."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shardwise.comm.background import hidden_until
from shardwise.comm.log import user_source
from shardwise.comm.plan import Step


class Span(NamedTuple):
    op: str
    source: str
    start: float
    stop: float
    step: Step | None
    """None for a kernel."""
    hidden_until: float
    """Before this time, the program went on with other work."""


recordings: list[list[Span]] = []
"""One list for each profile that is open."""


def timed(action: Callable[[], Any], op: str, source: str | None, step: Step | None = None) -> Any:
    """A kernel that makes exchanges of its own gets the time around them."""
    start, earlier = time.perf_counter(), len(recordings[-1])
    result = action()
    if step is None:
        for inner in recordings[-1][earlier:]:
            for spans in recordings:
                spans.append(inner._replace(start=start, stop=inner.start, step=None))
            start = inner.stop
    stop = time.perf_counter()
    span = Span(op, source or user_source(), start, stop, step, hidden_until())
    for spans in recordings:
        spans.append(span)
    return result
