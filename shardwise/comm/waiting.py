"""The one place where a rank waits for others."""

import os
from typing import Any

from shardwise.comm.plan import Step
from shardwise.comm.world import World

_SPINS = range(50)


def wait(world: World, requests: list[Any], peers: list[int], step: Step) -> None:
    """Finish `requests`. The first `len(peers)` of them are receives from those ranks."""
    done = world.mpi.Request.Testall
    for _ in _SPINS:
        if done(requests):
            return
    # Polling, unlike MPI's blocking calls, lets a rank that shares this core run.
    while not done(requests):
        os.sched_yield()
