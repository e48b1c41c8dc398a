"""Which hosts a job runs on, and how many ranks each takes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from shardwise.errors import ArgumentError

# MPICH's spelling and Open MPI's, whichever of them is installed.
_ENTRY = re.compile(r"(?P<host>\w[\w.@-]*)(?:(?::|\s+slots=)(?P<slots>[1-9][0-9]*))?")


def read_hostfile(path: str) -> list[str]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"cannot read the host file {path} as UTF-8 text: {error}") from None
    return [line.partition("#")[0] for line in lines]


def parse_hosts(entries: Iterable[str], ranks: int | None) -> dict[str, int]:
    """Slots by host. A host named twice has the sum; if none has a count, `ranks` are spread evenly."""
    slots: Counter[str] = Counter()
    counted = False
    for entry in filter(None, map(str.strip, entries)):
        found = _ENTRY.fullmatch(entry)
        if found is None:
            raise ArgumentError(f"{entry!r} is not a host; write `name`, `name:4` or `name slots=4`")
        counted = counted or found["slots"] is not None or found["host"] in slots
        slots[found["host"]] += int(found["slots"] or 1)
    if not slots:
        raise ArgumentError("the list of hosts is empty")
    if counted or ranks is None:
        return dict(slots)
    each, extra = divmod(ranks, len(slots))
    return {host: each + (index < extra) for index, host in enumerate(list(slots)[:ranks])}
