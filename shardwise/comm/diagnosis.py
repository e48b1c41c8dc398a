"""What each rank was doing when a job went wrong, and the report made of it. Pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

from shardwise.comm.log import format_table

# A report on thousands of ranks that all say something else stays readable.
_MOST_ROWS = 32
_MOST_ERRORS = 4

_Fact = TypeVar("_Fact")


@dataclass(frozen=True)
class Status:
    doing: str
    source: str = ""
    awaited: tuple[int, ...] = ()
    ended: bool = False
    """The rank will take part in no further transfer."""
    error: str = ""
    """A traceback or an exit message."""
    code: int = 0
    """The exit status that the rank asks for."""
    caught: str = ""
    """An op's error since the rank's last transfer, which other ranks need not have had."""


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 1" and "ranks 0, 2-5"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    names = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(names)}"


def report(finding: str, statuses: Mapping[int, Status], size: int) -> str:
    """The errors, each once, then `finding`, then a table of all ranks if any had not ended."""
    failures = _grouped({rank: (s.doing, s.source, s.error) for rank, s in statuses.items() if s.code})
    lines = []
    for index, ((doing, source, error), ranks) in enumerate(list(failures.items())[:_MOST_ROWS]):
        where = f" at {source}" if source else ""
        # Past the first few, a traceback's last line has to do.
        shown = error.strip("\n") if index < _MOST_ERRORS else error.strip("\n").rpartition("\n")[2]
        lines.append(f"shardwise: {name_ranks(ranks)} {doing}{where}" + (f":\n{shown}" if shown else ""))
    if finding:
        lines.append(f"shardwise: {finding}")
    if not all_ended(statuses, size):
        caught = _grouped(
            {rank: s.caught for rank, s in statuses.items() if s.caught not in finding and not s.code}
        )
        for error, ranks in list(caught.items())[:_MOST_ERRORS]:
            lines.append(f"shardwise: {name_ranks(ranks)} went on after {error}")
        lines.append(_table(statuses, size))
    return "\n".join(lines)


def all_ended(statuses: Mapping[int, Status], size: int) -> bool:
    return len(statuses) == size and all(status.ended for status in statuses.values())


def _table(statuses: Mapping[int, Status], size: int) -> str:
    silent = Status("no answer: computing, outside shardwise, or cut off")
    groups = _grouped({rank: statuses.get(rank, silent) for rank in range(size)})
    rows = [
        (name_ranks(ranks), s.source or "-", name_ranks(s.awaited) if s.awaited else "-", s.doing)
        for s, ranks in groups.items()
    ]
    lines = format_table(("who", "where", "waits for", "what"), rows[:_MOST_ROWS]).splitlines()
    lines += [f"... and {len(rows) - _MOST_ROWS} more rows"] * (len(rows) > _MOST_ROWS)
    return "\n".join(f"  {line}" for line in lines)


def _grouped(by_rank: Mapping[int, _Fact]) -> dict[_Fact, list[int]]:
    groups = defaultdict(list)
    for rank in sorted(by_rank):
        groups[by_rank[rank]].append(rank)
    return groups
