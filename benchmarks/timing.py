"""Runs inside a job: times its contenders on each work, in alternation, and writes the samples as JSON."""

import json
import re
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

SAMPLE_SECONDS = 0.02
WORK_SECONDS = 1.0


class Trial(NamedTuple):
    step: Callable[[], Any]
    whole: Callable[[Any], Any] | None = None
    """From the first step's result to the full value, which must agree among the contenders."""


Contender = dict[str, Callable[[], Trial]]


def fingerprint(value: Any) -> list[float]:
    """The norm, and random projections, which a wrong or misplaced element changes."""
    flat = np.asarray(value, np.float64).ravel()
    probes = np.random.default_rng(0).standard_normal((4, 4099))
    folded = np.pad(flat, (0, -flat.size % 4099)).reshape(-1, 4099).sum(axis=0)
    return [float(np.linalg.norm(flat)), *(probes @ folded).tolist()]


def run_job(contenders: dict[str, Contender], rank: int, slowest: Callable[[float], float]) -> None:
    """`slowest` is the maximum over the job's ranks. The command line gives a pattern and a result file."""
    pattern, path = sys.argv[1:]
    results = []
    for work in dict.fromkeys(work for works in contenders.values() for work in works):
        if re.search(pattern, work):
            trials = {name: works[work]() for name, works in contenders.items() if work in works}
            results += _race(work, trials, slowest)
    if rank == 0:
        Path(path).write_text(json.dumps(results))


def _race(work: str, trials: dict[str, Trial], slowest: Callable[[float], float]) -> list[dict]:
    def timed(step: Callable[[], Any], repeats: int) -> float:
        slowest(0.0)
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        return slowest(time.perf_counter() - start) / repeats

    results, repeats, rounds = {}, {}, 15
    for name, trial in trials.items():
        first = trial.step()
        values = trial.whole and fingerprint(trial.whole(first))
        del first
        seconds = min(timed(trial.step, 1) for _ in range(2))
        repeats[name] = max(1, round(SAMPLE_SECONDS / seconds))
        rounds = min(rounds, max(3, round(WORK_SECONDS / seconds)))
        results[name] = {"work": work, "contender": name, "values": values, "seconds": []}
    for _ in range(rounds):
        for name, trial in trials.items():
            results[name]["seconds"].append(timed(trial.step, repeats[name]))
    peak_bytes = slowest(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024.0)
    return [{**result, "peak_bytes": peak_bytes} for result in results.values()]
