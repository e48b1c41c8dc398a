"""Wording of fault reports. Pure."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 1" and "ranks 0, 2-5"."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    names = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(names)}"
