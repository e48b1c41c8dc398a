"""Where the time goes: in kernels, in transfers, or waiting for a rank that has not arrived yet."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwise.comm import timeline
from shardwise.comm.log import format_table
from shardwise.comm.world import init_mesh, rank
from shardwise.errors import ArgumentError, UsageError
from shardwise.layout import ProcessMesh, Shard
from shardwise.runtime.distribute import from_local
from shardwise.runtime.mode import mode
from shardwise.runtime.tensor import DistTensor


class _Interval(NamedTuple):
    category: str
    op: str
    source: str
    start: float
    seconds: float
    details: dict[str, Any]


@dataclass
class ProfileRow:
    """This rank's seconds in one op at one line."""

    op: str
    source: str
    calls: int = 0
    compute: float = 0.0
    transfer: float = 0.0
    waiting: float = 0.0
    hidden: float = 0.0
    """In transfers while other ops ran. It is no part of the block's time."""


class Profile:
    """Filled in when the `with` block ends."""

    def __init__(self) -> None:
        self.rows: list[ProfileRow] = []
        self.seconds = 0.0
        self._intervals: list[_Interval] | None = None

    def _fill(self, intervals: list[_Interval], seconds: float) -> None:
        rows: dict[tuple[str, str], ProfileRow] = {}
        counts: Counter[tuple[str, str, str]] = Counter()
        for category, op, source, _, length, _ in intervals:
            row = rows.setdefault((op, source), ProfileRow(op, source))
            setattr(row, category, getattr(row, category) + length)
            counts[category, op, source] += 1
            row.calls = max(row.calls, counts[category, op, source])
        self.rows = sorted(rows.values(), key=lambda row: -(row.compute + row.transfer + row.waiting))
        self.seconds, self._intervals = seconds, intervals

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one trace of all ranks, which Perfetto opens. Collective; rank 0 writes."""
        if self._intervals is None:
            raise UsageError("save the profile after its `with` block has ended")
        events = [{"ph": "M", "name": "process_name", "pid": rank(), "args": {"name": f"rank {rank()}"}}]
        for category, op, source, start, seconds, details in self._intervals:
            name = op if category == "compute" else f"{op}: {category}"
            place = {"pid": rank(), "tid": int(category == "hidden"), "ts": start * 1e6, "dur": seconds * 1e6}
            events.append(
                {"ph": "X", "name": name, "cat": category, **place, "args": {"source": source, **details}}
            )
        text = ("," if rank() else "") + json.dumps(events)[1:-1]
        joined = _joined(np.frombuffer(text.encode(), np.uint8)).reshard(None, ProcessMesh([0])).local
        if joined is not None:
            Path(path).write_bytes(b'{"traceEvents": [' + joined.tobytes() + b"]}")

    def __str__(self) -> str:
        def cells(*seconds: float) -> list[str]:
            return [f"{value * 1e3:.3f}" if value else "" for value in seconds]

        parts = ["compute", "transfer", "waiting"] + ["hidden"] * any(row.hidden for row in self.rows)
        totals = [sum(getattr(row, part) for row in self.rows) for part in parts]
        lines = [[r.op, r.source, str(r.calls), *cells(*attrgetter(*parts)(r))] for r in self.rows]
        header = ("op", "source", "calls", *(f"{part} ms" for part in parts))
        table = format_table(header, [*lines, ["total", "", "", *cells(*totals)]], right=len(parts) + 1)
        outside = self.seconds - sum(totals[:3])
        return f"{table}\n{self.seconds * 1e3:.3f} ms in all, {outside * 1e3:.3f} ms outside ops"


@contextmanager
def profile(path: str | os.PathLike[str] | None = None) -> Iterator[Profile]:
    """Time the ops inside the `with` block, which all ranks enter. With `path`, also save the trace there."""
    usable = rank() != 0 or path is None or (Path(path).parent.is_dir() and not Path(path).is_dir())
    # This also makes the ranks start their clocks together.
    if not _joined(np.array([usable])).numpy().all():
        raise ArgumentError(f"cannot write a trace to {path}: give a file name in a folder that exists")
    result, origin = Profile(), time.perf_counter()
    spans: list[timeline.Span] = []
    timeline.recordings.append(spans)
    try:
        yield result
        mode.interpreter.cut()
    finally:
        timeline.recordings.pop()
    seconds = time.perf_counter() - origin
    result._fill(list(_intervals(spans, origin)), seconds)
    if path is not None:
        result.save(path)


def _joined(block: np.ndarray) -> DistTensor:
    return from_local(block, init_mesh(), [Shard(0)])


def _intervals(spans: list[timeline.Span], origin: float) -> Iterator[_Interval]:
    """A transfer counts as waiting until the last of the rank's peers has begun it too."""
    turns: Counter[int] = Counter()
    starts = []
    for span in spans:
        if span.step is not None:
            request = span.step.digest % 2**52
            turns[request] += 1
            starts.append((request, turns[request], rank(), span.start - origin))
    began = {tuple(row[:3]): row[3] for row in _joined(np.array(starts).reshape(-1, 4)).numpy().tolist()}
    own = iter(starts)
    for op, source, start, stop, step, hidden_until in spans:
        start, stop = start - origin, stop - origin
        shown = min(stop, max(start, hidden_until - origin))
        if step is None:
            if shown < stop or not hidden_until:
                yield _Interval("compute", op, source, shown, stop - shown, {})
            continue
        request, turn = next(own)[:2]
        ready = min(stop, max([shown, *(began.get((request, turn, m.peer), start) for m in step.messages)]))
        details = {"kind": step.kind, "bytes_received": step.bytes_received}
        if shown > start:
            yield _Interval("hidden", op, source, start, shown - start, details)
        if ready > shown:
            yield _Interval("waiting", op, source, shown, ready - shown, {})
        yield _Interval("transfer", op, source, ready, stop - ready, details)
