"""Timing contenders in alternation, so that a change in the machine's speed reaches them all alike."""

import resource
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

SAMPLE_SECONDS = 0.02
WORK_SECONDS = 4.0
FEWEST_ROUNDS, MOST_ROUNDS = 5, 30
comm = MPI.COMM_WORLD


class Trial(NamedTuple):
    step: Callable[[], Any]
    whole: Callable[[Any], Any] | None = None
    """From the first step's result to the full value, which must agree among the contenders."""
    alone: bool = False
    """Rank 0 drives all cores, and the other ranks sleep meanwhile."""


Contender = dict[str, Callable[[], Trial]]


def fingerprint(value: Any) -> list[float]:
    """The norm, and random projections, which a wrong or misplaced element changes."""
    flat = np.asarray(value, np.float64).ravel()
    probes = np.random.default_rng(0).standard_normal((4, 4099))
    folded = np.pad(flat, (0, -flat.size % 4099)).reshape(-1, 4099).sum(axis=0)
    return [float(np.linalg.norm(flat)), *(probes @ folded).tolist()]


def _timed(trial: Trial, repeats: int) -> float:
    """Seconds a step, on the slowest rank."""
    comm.Barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        trial.step()
    seconds = (time.perf_counter() - start) / repeats
    if trial.alone:
        finished = comm.Ibarrier()
        while not finished.Test():
            time.sleep(0.005)
    return comm.allreduce(seconds, MPI.MAX)


def race(work: str, trials: dict[str, Trial]) -> list[dict]:
    results, repeats, rounds = {}, {}, MOST_ROUNDS
    for name, trial in trials.items():
        first = trial.step()
        values = trial.whole and fingerprint(trial.whole(first))
        del first
        seconds = min(_timed(trial, 1) for _ in range(2))
        repeats[name] = max(1, round(SAMPLE_SECONDS / seconds))
        rounds = min(rounds, max(FEWEST_ROUNDS, round(WORK_SECONDS / seconds)))
        results[name] = {"work": work, "contender": name, "values": values, "seconds": []}
    for number in range(rounds):
        # Every other round runs backwards, so that no contender always follows the same one.
        for name, trial in list(trials.items())[:: -1 if number % 2 else 1]:
            # The contender before has emptied the caches. Steps too long to repeat do not fit in them anyway.
            if repeats[name] > 1:
                _timed(trial, 1)
            results[name]["seconds"].append(_timed(trial, repeats[name]))
    peak_bytes = comm.allreduce(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, MPI.MAX)
    return [{**result, "peak_bytes": peak_bytes} for result in results.values()]
