"""How ranks tell each other that something is wrong. Silent until a rank fails, or has waited a while.

Two peers swap a message each way in every exchange, and both count their swaps. A rank that has waited
sends its peers a probe: "I am in our n-th swap, with this tag". That proves a fault, however late it comes,
if the peer is in its n-th swap with another tag, or has ended with fewer swaps, or if probes form a cycle.

Whoever finds a fault calls the roll. The lowest caller prints what all ranks answered, and ends the job.
"""

from __future__ import annotations

import math
import os
import socket
import sys
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TextIO

from shardwise.comm.attempts import Attempts, Notice, sending
from shardwise.comm.background import caller
from shardwise.comm.diagnosis import Status, all_ended, report
from shardwise.comm.environment import JOB_VARIABLE, cancel_slurm_step
from shardwise.comm.log import user_source
from shardwise.comm.turns import Turns

# Ranks that compute do not answer a roll call, so it lasts this long at most.
ROLL_CALL_SECONDS = 2.0
INTERRUPTED = 130

_PROBE, _CALL, _ANSWER, _VERDICT, _NOTICE, _RECEIPT = range(6)

Wait = tuple[int, int]
"""A rank, and which of its long waits is meant."""


class Probe(NamedTuple):
    swap: int
    tag: int
    blocked: frozenset[Wait]
    """The waits that cannot end before this swap does, the sender's own among them."""
    meetings: int
    in_main: bool
    """Whether the main thread waits, before the end of its program."""


class Watch:
    def __init__(self, comm: Any, is_whole_job: bool) -> None:
        self.is_whole_job = is_whole_job
        """If not, ranks that shardwise cannot see may be waiting for these."""
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.aborts = True
        self.stream: TextIO | None = None
        """Where reports go in place of sys.stderr."""
        self.swaps = [0] * self.size
        """How many swaps this rank has begun with each peer."""
        self.verdict: str | None = None
        """The report of a roll call that did not end the job."""
        self.broken: str | None = None
        """Why no transfer is possible any more."""
        self.usual_thread = threading.main_thread().ident
        """Its transfers need no checks but the tag. None once something unusual has happened."""
        self.is_forked = False
        self.main_has_ended = False
        self.turns = Turns()
        self.gone_back: Collection[int] = ()
        """The peers of the present swap for which its tag is one higher; see `Turns.gone_back`."""
        self.attempts = Attempts(self.rank, self.swaps)
        self.caught = ""
        """The error of a failed attempt, until a transfer has followed it."""
        self.receipts_due: set[int] = set()
        self.abandoned: list[Any] = []
        """Unfinished requests, whose buffers MPI may still write to."""
        self.long_waits = self.meetings = 0
        self._probes: dict[int, Probe] = {}
        self._sent_probes: dict[int, tuple[Probe, Any]] = {}
        self._callers: dict[int, Status | None] = {}
        self._answers: dict[int, Status] = {}
        self._notices: dict[int, Notice] = {}
        self._arriving: list[Any] = []
        self._leaving: list[Any] = []

    def on_fork(self) -> None:
        self.is_forked = True

    def break_off(self, why: str) -> None:
        self.broken, self.usual_thread = why, None

    def fail_attempt(self, digest: bytes, ranks: Collection[int], error: BaseException) -> None:
        self.caught = f"{type(error).__name__} at {user_source()}: {error}"
        self.attempts.add(digest, ranks, self.caught)
        self.usual_thread = None

    def send_notices(self, peers: Collection[int]) -> None:
        for peer, notice in self.attempts.notices(peers).items():
            self.receipts_due.add(peer)
            self._send(peer, _NOTICE, notice)

    def has_news(self) -> bool:
        return bool(self._notices or self._arriving or self.comm.Iprobe())

    def hear_notices(self, status: Status) -> None:
        """Answer those that are about the present swap, unless its data must not be sent."""
        self._listen(status)
        for peer in [peer for peer, notice in self._notices.items() if notice.swap <= self.swaps[peer]]:
            self.usual_thread, notice = None, self._notices.pop(peer)
            if error := self.attempts.hear(peer, notice):
                self.say(
                    f"shardwise: rank {peer} went on after {error}\n"
                    f"Rank {self.rank} cannot check whether the two are still in step."
                )
            self.check_origin(status)
            if self.verdict is None:
                self._send(peer, _RECEIPT, None)

    def check_origin(self, status: Status) -> None:
        if self.verdict is None and (failure := self.attempts.spoiled(sending.get())):
            self.call_roll(
                status,
                f"ranks are out of step: rank {failure[0]} caught {failure[1]}\nThat call succeeded on rank "
                f"{self.rank}, which now sends data computed from it. An error in the data is raised only "
                "where the data is; check it beforehand, or agree on what to do (through mpi4py)",
            )

    def check_turns(self, status: Status) -> None:
        if self.verdict is None and self.turns.collision is not None:
            self.call_roll(
                status,
                f"two threads of rank {self.rank} make transfers at once ({self.turns.collision}), which "
                "would mix their data; use one thread at a time, in the same order on all ranks",
            )

    def check_ended_main(self, status: Status) -> None:
        """While other threads outlive the main one, they may make transfers, but not in its place."""
        self._listen(status)
        if any(probe.in_main for probe in self._blocked_by_me().values()):
            self._report_early_finish(status)

    def check_wait(self, status: Status, tag: int) -> None:
        """Look for a fault in a long wait for `status.awaited`."""
        self._listen(status)
        me = (self.rank, self.long_waits)
        behind = frozenset().union(*(probe.blocked for probe in self._blocked_by_me().values()))
        in_main = caller() is threading.main_thread() and not self.main_has_ended
        tags = {peer: tag + (peer in self.gone_back) for peer in status.awaited}
        for peer in status.awaited:
            self._probe(peer, Probe(self.swaps[peer], tags[peer], behind | {me}, self.meetings, in_main))
        heard = {peer: self._probes[peer] for peer in status.awaited if peer in self._probes}
        if any(probe.swap == self.swaps[peer] and probe.tag != tags[peer] for peer, probe in heard.items()):
            self.call_roll(
                status, "ranks disagree on a transfer; all must make the same calls in the same order"
            )
        elif me in behind:
            self.call_roll(status, "deadlock: ranks wait for each other in different transfers")

    def meet(self, status: Status, patience: float = math.inf) -> None:
        """Return once all ranks have ended. It is a fault if one of them waits for this rank instead."""
        started = time.monotonic()
        barrier = None
        while barrier is None or not barrier.Test():
            self._listen(status)
            # Only then is no probe left under way when MPI shuts down.
            if barrier is None and all(request.Test() for _, request in self._sent_probes.values()):
                barrier = self.comm.Ibarrier()
            waited = time.monotonic() - started
            if any(probe.meetings == self.meetings for probe in self._blocked_by_me().values()):
                self._report_early_finish(status)
            elif waited > patience:
                self.call_roll(status, "")
            time.sleep(min(waited / 10, 0.02))
        self.meetings += 1
        self.caught = ""

    def call_roll(self, status: Status, finding: str) -> None:
        """Report a fault. Returns, with `verdict` set, if all ranks have ended or aborting is turned off."""
        # When all ranks fail together, few of them should call.
        time.sleep(0.02 * math.log2(self.rank + 1))
        self._listen(status)
        if self.verdict is not None:
            return
        if not self._callers:
            self._callers[self.rank] = status
            self._send_to_all(_CALL, None)
        started = time.monotonic()
        while self.verdict is None:
            leads = min(self._callers) == self.rank
            # A caller that is cut off gives no verdict, so the others give theirs in the end.
            late = time.monotonic() - started > ROLL_CALL_SECONDS * (1 if leads else 2.5)
            if late or (leads and len(self._answers) == self.size - 1):
                self._conclude(status, finding)
            time.sleep(0.005)
            self._listen(status)

    def say(self, text: str) -> None:
        flush_output()
        stream = self.stream or sys.stderr
        # One write, so that the lines of several ranks do not mix.
        with suppress(OSError, ValueError):
            stream.write(text + "\n")
            stream.flush()

    def _report_early_finish(self, status: Status) -> None:
        self.call_roll(status, f"rank {self.rank} finished early, while others still wait for it")

    def _conclude(self, status: Status, finding: str) -> None:
        statuses = {**self._answers, self.rank: replace(status, caught=self.caught)}
        text = report(finding, statuses, self.size)
        codes = [statuses[rank].code for rank in sorted(statuses) if statuses[rank].code]
        orderly = self.is_whole_job and all_ended(statuses, self.size) and INTERRUPTED not in codes
        if self.aborts and not orderly:
            self.say(text)
            abort(codes[0] if codes else 1)
        # Ranks that all pass the same number to sys.exit have nothing to be told.
        if orderly and (status.error or len({replace(s, caught="") for s in statuses.values()}) > 1):
            self.say(text)
        self.verdict = text
        self._send_to_all(_VERDICT, text)

    def _blocked_by_me(self) -> dict[int, Probe]:
        return {peer: probe for peer, probe in self._probes.items() if probe.swap > self.swaps[peer]}

    def _probe(self, peer: int, probe: Probe) -> None:
        """One at a time, or they would pile up at a rank that never has to wait."""
        last, request = self._sent_probes.get(peer, (None, None))
        if probe != last and (request is None or request.Test()):
            self._sent_probes[peer] = probe, self.comm.issend((_PROBE, self.rank, probe), peer)

    def _listen(self, status: Status) -> None:
        """Take in what has come, and answer roll calls."""
        while (message := self.comm.improbe()) is not None:
            self._arriving.append(message.irecv())
        unfinished = []
        for request in self._arriving:
            arrived, content = request.test()
            if arrived:
                self._take(*content)
            else:
                unfinished.append(request)
        self._arriving = unfinished
        for asker, told in self._callers.items():
            if told != status and asker != self.rank:
                flush_output()
                self._callers[asker] = status
                self._send(asker, _ANSWER, replace(status, caught=self.caught))

    def _take(self, kind: int, sender: int, content: Any) -> None:
        if kind == _PROBE:
            self._probes[sender] = content
        elif kind == _CALL:
            self._callers[sender] = None
        elif kind == _ANSWER:
            self._answers[sender] = content
        elif kind == _NOTICE:
            self._notices[sender] = content
        elif kind == _RECEIPT:
            self.receipts_due.discard(sender)
        else:
            self.verdict = content

    def _send(self, peer: int, kind: int, content: Any) -> None:
        self._leaving = [request for request in self._leaving if not request.Test()]
        self._leaving.append(self.comm.isend((kind, self.rank, content), peer))

    def _send_to_all(self, kind: int, content: Any) -> None:
        peers = (peer for peer in range(self.size) if peer != self.rank)
        self._leaving += [self.comm.isend((kind, self.rank, content), peer) for peer in peers]


def abort(code: int) -> None:
    """End the job. Before MPI has started this may return, and the exit status then ends it."""
    code = code % 256 or 1
    with suppress(KeyError, OSError), open(os.environ[JOB_VARIABLE], "r+") as notice:
        notice.write(f"{code:<3}\n")
    # The launcher drops output that it has not yet forwarded.
    time.sleep(0.1)
    if "HYDI_CONTROL_FD" in os.environ and "PMI_FD" in os.environ:
        # MPICH's mpiexec ignores the exit of a rank that never started MPI, and often reports an MPI_Abort
        # as a crash. It does heed this request, from a rank that stays to be ended.
        with suppress(OSError), socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as launcher:
            launcher.sendall(f"cmd=abort exitcode={code}\n".encode())
            time.sleep(1)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.COMM_WORLD.Abort(code)
    cancel_slurm_step()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
