"""The timeout for NCCL's work on a stream. The host may be waiting for it inside any call of CuPy's."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Any

from shardwise.backend.devices import deferred_checks
from shardwise.comm.diagnosis import name_ranks
from shardwise.comm.plan import Step
from shardwise.comm.settings import settings
from shardwise.comm.watch import abort
from shardwise.comm.world import world
from shardwise.errors import CommError

_POLL_SECONDS = 0.5


class StallWatch:
    """An event follows each transfer of one communicator, and a thread sees that they keep arriving."""

    def __init__(self, cuda: Any, comm: Any) -> None:
        self.cuda, self.comm = cuda, comm
        self.pending: deque[tuple[Any, Step]] = deque()
        threading.Thread(target=self._watch, args=(cuda.Device(),), daemon=True).start()

    def expect(self, step: Step) -> None:
        event = self.cuda.Event(disable_timing=True)
        event.record()
        self.pending.append((event, step))

    def _watch(self, gpu: Any) -> None:
        gpu.use()
        # Counted in polls, so that a job that was suspended is not taken for stalled.
        waited = 0.0
        while waited <= settings.timeout:
            time.sleep(_POLL_SECONDS)
            while self.pending and self.pending[0][0].done:
                self.pending.popleft()
                waited = 0.0
            if self.pending:
                waited += _POLL_SECONDS
                if waited - _POLL_SECONDS <= settings.warn_after < waited:
                    wait = self._wait("has waited", settings.warn_after)
                    world().watch.say(f"shardwise: {wait}; it gives up after {settings.timeout:g} s")
        self._give_up(
            f"timeout: {self._wait('waited', settings.timeout)}; check those GPUs and the network, "
            "with NCCL_DEBUG=WARN"
        )

    def _wait(self, verb: str, seconds: float) -> str:
        step = self.pending[0][1]
        return (
            f"the GPU of rank {step.rank} {verb} {seconds:g} s for NCCL's {step.kind} of {step.transfer}, "
            f"among {name_ranks(step.group)}"
        )

    def _give_up(self, verdict: str) -> None:
        def refuse_values() -> None:
            raise CommError(verdict)

        watch = world().watch
        if watch.aborts:
            watch.say(f"shardwise: {verdict}")
            abort(1)
        watch.break_off(verdict)
        # This frees the stream, but leaves garbage in what was being received.
        deferred_checks.append(refuse_values)
        self.comm.abort()
