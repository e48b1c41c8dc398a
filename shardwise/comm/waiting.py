"""The one place where a rank waits for others."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

from shardwise.backend.devices import Array
from shardwise.comm.diagnosis import Status, name_ranks
from shardwise.comm.log import user_source
from shardwise.comm.plan import Step
from shardwise.comm.settings import settings
from shardwise.comm.world import World
from shardwise.errors import CommError

Swaps = Sequence[tuple[int, Array | None, Array | None]]
"""For each peer: its rank, the array that goes to it, and the array that it fills."""

_SPINS = range(50)

# A rank polls without pause for this long, and then naps between polls.
_EAGER_SECONDS = 1.0
_EAGER_SECONDS_ON_SHARED_CORES = 0.002
_LONGEST_NAP_SECONDS = 0.001
# A large message moves only while both ends poll. Even between naps it moves much faster than this.
_EAGER_BYTES_PER_SECOND = 10e6

_FIRST_CHECK_SECONDS = 0.3
_CHECK_EVERY_SECONDS = 0.05


def wait(world: World, requests: list[Any], swaps: Swaps, step: Step, tag: int = 0) -> None:
    """Finish `requests`: a send and then a receive for each of `swaps`, with `tag`; or a collective."""
    done = world.mpi.Request.Testall
    try:
        for _ in _SPINS:
            if done(requests):
                return
        _wait_longer(world, requests, swaps, step, tag)
    except BaseException as error:
        world.watch.abandoned += requests
        # The peers may or may not finish this exchange, so a later one could take its messages.
        world.watch.broken = f"{type(error).__name__}: {error}"
        raise


def _wait_longer(world: World, requests: list[Any], swaps: Swaps, step: Step, tag: int) -> None:
    done, clock = world.mpi.Request.Testall, time.perf_counter
    eager = _EAGER_SECONDS_ON_SHARED_CORES if world.shares_cores else _EAGER_SECONDS
    next_check = _FIRST_CHECK_SECONDS
    long_wait = None
    started = clock()
    while not done(requests):
        waited = clock() - started
        if (
            waited < eager
            or (waited - eager) * _EAGER_BYTES_PER_SECOND * len(step.group) < step.transfer.source.nbytes
        ):
            # Unlike MPI's blocking calls, this lets a rank that shares the core run.
            os.sched_yield()
        else:
            time.sleep(min(waited / 20, _LONGEST_NAP_SECONDS))
        if waited > next_check:
            long_wait = long_wait or _LongWait(world, step, tag)
            receives = zip(swaps, requests[1::2], strict=True)
            long_wait.check({swap[0] for swap, request in receives if not request.Test()}, waited)
            next_check = waited + _CHECK_EVERY_SECONDS


class _LongWait:
    def __init__(self, world: World, step: Step, tag: int) -> None:
        self.watch, self.tag = world.watch, tag
        self.watch.long_waits += 1
        source = step.transfer.source
        self.doing = f"{step.kind} of {step.transfer}, on {source.mesh}"
        self.source = user_source()
        self.warned = False

    def check(self, awaited: set[int], waited: float) -> None:
        watch = self.watch
        status = Status(self.doing, self.source, tuple(sorted(awaited)))
        watch.check_wait(status, self.tag)
        whom = name_ranks(awaited) if awaited else "its data to move"
        if waited > settings.timeout:
            watch.call_roll(
                status,
                f"timeout: rank {watch.rank} waited {settings.timeout:g} s for {whom}; if that is to be "
                "expected, raise SHARDWISE_TIMEOUT or sw.configure(timeout=...)",
            )
        elif waited > settings.warn_after and not self.warned:
            self.warned = True
            watch.say(
                f"shardwise: rank {watch.rank} has waited {settings.warn_after:g} s for {whom} at "
                f"{self.source}, in {self.doing}; it gives up after {settings.timeout:g} s"
            )
        if watch.verdict is not None:
            raise CommError(watch.verdict.removeprefix("shardwise: "))
