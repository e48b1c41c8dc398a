"""The one place where a rank waits for others."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from shardwise.backend.devices import Array
from shardwise.comm.background import caller, rested
from shardwise.comm.diagnosis import Status, name_ranks
from shardwise.comm.log import user_source
from shardwise.comm.plan import Step
from shardwise.comm.settings import settings
from shardwise.comm.watch import Watch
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

# A peer may be holding its message back until this rank has heard of a failure there.
_FIRST_LISTEN_SECONDS = 0.002
_FIRST_CHECK_SECONDS = 0.3
_CHECK_EVERY_SECONDS = 0.05


def wait(world: World, requests: list[Any], swaps: Swaps, step: Step, tag: int = 0) -> None:
    """Finish `requests`: a send and then a receive for each of `swaps`, with `tag`; or a collective."""
    done = world.mpi.Request.Testall
    try:
        for _ in _SPINS:
            if done(requests):
                return
        _wait_longer(world, step, tag, partial(done, requests), partial(_silent_peers, swaps, requests))
    except BaseException as error:
        world.watch.abandoned += requests
        # The peers may or may not finish this exchange, so a later one could take its messages.
        world.watch.break_off(f"{type(error).__name__}: {error}")
        raise


def tell_of_failures(world: World, peers: Collection[int], step: Step, tag: int) -> None:
    """Return once the peers know of the ops that raised here, and have nothing against this swap."""
    watch = world.watch
    try:
        watch.check_origin(status_in(step))
        raise_verdict(watch)
        watch.send_notices(peers)
        _wait_longer(world, step, tag, lambda: not watch.receipts_due, watch.receipts_due.copy, 0)
    except BaseException as error:
        watch.break_off(f"{type(error).__name__}: {error}")
        raise


def status_in(step: Step) -> Status:
    doing = f"{step.kind} of {step.transfer}, on {step.transfer.source.mesh}"
    if caller() is not threading.main_thread():
        doing += f", in thread {threading.current_thread().name!r}"
    return Status(doing, user_source())


def raise_verdict(watch: Watch) -> None:
    if watch.verdict is not None:
        raise CommError(watch.verdict.removeprefix("shardwise: "))


def _silent_peers(swaps: Swaps, requests: list[Any]) -> set[int]:
    return {swap[0] for swap, request in zip(swaps, requests[1::2], strict=True) if not request.Test()}


def _wait_longer(
    world: World,
    step: Step,
    tag: int,
    done: Callable[[], bool],
    awaited: Callable[[], set[int]],
    next_listen: float = _FIRST_LISTEN_SECONDS,
) -> None:
    clock = time.perf_counter
    eager = _EAGER_SECONDS_ON_SHARED_CORES if world.shares_cores else _EAGER_SECONDS
    next_check = _FIRST_CHECK_SECONDS
    long_wait = None
    started = clock()
    while not done():
        waited = clock() - started
        if rested():
            pass
        elif (
            waited < eager
            or (waited - eager) * _EAGER_BYTES_PER_SECOND * len(step.group) < step.transfer.source.nbytes
        ):
            # Unlike MPI's blocking calls, this lets a rank that shares the core run.
            os.sched_yield()
        else:
            time.sleep(min(waited / 20, _LONGEST_NAP_SECONDS))
        if waited > next_listen:
            if world.watch.has_news():
                long_wait = long_wait or _LongWait(world, step, tag)
                long_wait.listen(awaited())
            next_listen = waited + min(waited / 2, _CHECK_EVERY_SECONDS)
        if waited > next_check:
            long_wait = long_wait or _LongWait(world, step, tag)
            long_wait.check(awaited(), waited)
            next_check = waited + _CHECK_EVERY_SECONDS


class _LongWait:
    def __init__(self, world: World, step: Step, tag: int) -> None:
        self.watch, self.tag = world.watch, tag
        self.watch.long_waits += 1
        self.status = status_in(step)
        if self.watch.gone_back:
            doing = f"{self.status.doing}, after a thread that was started later"
            self.status = replace(self.status, doing=doing)
        self.warned = False

    def listen(self, awaited: set[int]) -> None:
        self.status = replace(self.status, awaited=tuple(sorted(awaited)))
        self.watch.hear_notices(self.status)
        self.watch.check_turns(self.status)
        raise_verdict(self.watch)

    def check(self, awaited: set[int], waited: float) -> None:
        self.listen(awaited)
        watch, status = self.watch, self.status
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
                f"{status.source}, in {status.doing}; it gives up after {settings.timeout:g} s"
            )
        raise_verdict(watch)
