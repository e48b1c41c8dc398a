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
import time
from contextlib import suppress
from typing import Any, NamedTuple, TextIO

from shardwise.comm.diagnosis import Status, all_ended, report
from shardwise.comm.environment import JOB_VARIABLE

# Ranks that compute do not answer a roll call, so it lasts this long at most.
ROLL_CALL_SECONDS = 2.0
INTERRUPTED = 130

_PROBE, _CALL, _ANSWER, _VERDICT = range(4)

Wait = tuple[int, int]
"""A rank, and which of its long waits is meant."""


class Probe(NamedTuple):
    swap: int
    tag: int
    blocked: frozenset[Wait]
    """The waits that cannot end before this swap does, the sender's own among them."""
    meetings: int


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
        self.abandoned: list[Any] = []
        """Unfinished requests, whose buffers MPI may still write to."""
        self.long_waits = self.meetings = 0
        self._probes: dict[int, Probe] = {}
        self._sent_probes: dict[int, tuple[Probe, Any]] = {}
        self._callers: dict[int, Status | None] = {}
        self._answers: dict[int, Status] = {}
        self._arriving: list[Any] = []
        self._leaving: list[Any] = []

    def check_wait(self, status: Status, tag: int) -> None:
        """Look for a fault in a long wait for `status.awaited`."""
        self._listen(status)
        me = (self.rank, self.long_waits)
        behind = frozenset().union(*(probe.blocked for probe in self._blocked_by_me().values()))
        for peer in status.awaited:
            self._probe(peer, Probe(self.swaps[peer], tag, behind | {me}, self.meetings))
        heard = {peer: self._probes[peer] for peer in status.awaited if peer in self._probes}
        if any(probe.swap == self.swaps[peer] and probe.tag != tag for peer, probe in heard.items()):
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
                self.call_roll(status, f"rank {self.rank} finished early, while others still wait for it")
            elif waited > patience:
                self.call_roll(status, "")
            time.sleep(min(waited / 10, 0.02))
        self.meetings += 1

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
        _flush_output()
        stream = self.stream or sys.stderr
        # One write, so that the lines of several ranks do not mix.
        with suppress(OSError, ValueError):
            stream.write(text + "\n")
            stream.flush()

    def _conclude(self, status: Status, finding: str) -> None:
        statuses = {**self._answers, self.rank: status}
        text = report(finding, statuses, self.size)
        codes = [statuses[rank].code for rank in sorted(statuses) if statuses[rank].code]
        orderly = self.is_whole_job and all_ended(statuses, self.size) and INTERRUPTED not in codes
        if self.aborts and not orderly:
            self.say(text)
            abort(codes[0] if codes else 1)
        # Ranks that all pass the same number to sys.exit have nothing to be told.
        if orderly and (status.error or len(set(statuses.values())) > 1):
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
        for caller, told in self._callers.items():
            if told != status and caller != self.rank:
                _flush_output()
                self._callers[caller] = status
                self._leaving.append(self.comm.isend((_ANSWER, self.rank, status), caller))

    def _take(self, kind: int, sender: int, content: Any) -> None:
        if kind == _PROBE:
            self._probes[sender] = content
        elif kind == _CALL:
            self._callers[sender] = None
        elif kind == _ANSWER:
            self._answers[sender] = content
        else:
            self.verdict = content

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


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
