"""Which transfers a rank starts and then leaves to run, and how."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from shardwise.comm.background import Flight, overlapping
from shardwise.comm.gpu.streams import StreamFlight
from shardwise.comm.plan import Transfer, plan_transfer
from shardwise.comm.settings import settings
from shardwise.comm.world import world

sends_return_early: ContextVar[bool] = ContextVar("sends_return_early", default=False)


def overlaps(transfer: Transfer) -> bool:
    """Between the CPUs of one host a transfer is a copy, and takes the same cores as the arithmetic."""
    if settings.overlap is False or threading.current_thread() is not threading.main_thread():
        return False
    if transfer.source.device != "cpu":
        return True
    if settings.overlap is None and world().local_size == world().size:
        return False
    return _can_overlap(transfer, settings.overlap is None)


@lru_cache(maxsize=4096)
def _can_overlap(transfer: Transfer, must_cross_hosts: bool) -> bool:
    job = world()
    peers = {message.peer for step in plan_transfer(transfer, job.rank) for message in step.messages}
    if must_cross_hosts:
        peers -= job.local_ranks
    return bool(peers) and job.mpi.Query_thread() == job.mpi.THREAD_MULTIPLE


def started(transfer: Transfer, run: Callable[[], Any]) -> Flight | StreamFlight:
    """Begin `run`, which makes a transfer that `overlaps`."""
    return Flight(run) if transfer.source.device == "cpu" else StreamFlight(run)


@contextmanager
def without_blocking_sends() -> Iterator[None]:
    """Inside, a rank that gets nothing from a transfer goes on while its block travels."""
    token = sends_return_early.set(True)
    try:
        with overlapping():
            yield
    finally:
        sends_return_early.reset(token)
