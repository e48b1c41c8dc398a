"""The course of a save: lock, write on all ranks, commit on rank 0, unlock. Also in the background."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.backend.devices import Array
from shardwise.comm.settings import settings
from shardwise.comm.watch import abort, flush_output
from shardwise.comm.world import rank, world, world_size
from shardwise.io.agreement import Job, first_said
from shardwise.io.errors import FileError
from shardwise.io.staging import Staging, scratch_name
from shardwise.io.stored import host_bytes

_LONGEST_POLL_SECONDS = 1.0

_pending: PendingSave | None = None


def finish_pending(path: Path | None = None) -> None:
    """Wait for the save that runs in the background; with `path`, only if that is where it writes."""
    if _pending is not None and (path is None or first_said(_pending._writes(path) or None)):
        _pending.wait()


@atexit.register
def _fail_if_lost() -> None:
    """Python has let the thread finish by now. A job whose last save failed unseen must not pass for done."""
    if _pending is not None and _pending._failed_in == os.getpid() and world().watch.aborts:
        flush_output()
        abort(1)


class Writer:
    """Used in a `with` block on all ranks. Transfers happen in the block, and file work goes through `do`."""

    def __init__(self, job: Job, *, is_checkpoint: bool, background: bool) -> None:
        self.job, self.staging = job, Staging(job.path.resolve(), is_checkpoint)
        self.pending: PendingSave | None = None
        self._queue: list[Callable[[], None]] | None = [] if background else None

    def __enter__(self) -> Writer:
        finish_pending()
        try:
            place, self.generation = self.job.on_first(self.staging.claim)
        except BaseException:
            self.staging.release()
            raise
        self.folder = Path(place)
        self.job.attempt(require_shared, self.folder)
        return self

    def __exit__(self, *_: object) -> None:
        if self.pending is None:
            self.staging.release()

    def bytes_of(self, block: Array) -> np.ndarray | None:
        """As they are now, whenever they are written. None if this rank has failed."""
        return self.job.attempt(host_bytes if self._queue is None else _copied_bytes, block)

    def do(self, work: Callable[..., None], *arguments: Any) -> None:
        if self._queue is None:
            self.job.attempt(work, *arguments)
        else:
            self._queue.append(partial(work, *arguments))

    def commit(self, switch: Callable[[], None]) -> PendingSave | None:
        """Have rank 0 call `switch` once all ranks have written."""
        global _pending
        self.job.agree()
        if self._queue is None:
            self.job.on_first(self._switch_and_release, switch)
        else:
            _pending = self.pending = PendingSave(self, self._queue, switch)
        return self.pending

    def _switch_and_release(self, switch: Callable[[], None]) -> None:
        """Before any rank returns, so that none finds the save's scratch files."""
        switch()
        self.staging.release()


class PendingSave:
    """A save that is being written in the background.

    Its thread never uses MPI. Each rank leaves a file that says how its writing ended, and rank 0 commits
    when it sees them all, so the save takes effect even if the program does not wait for it.
    """

    def __init__(self, writer: Writer, queue: list[Callable[[], None]], switch: Callable[[], None]) -> None:
        self._job, self._staging = writer.job, writer.staging
        self._folder, self._generation = writer.folder, writer.generation
        self._rank, self._ranks = rank(), world_size()
        self._told, self._all_wrote = threading.Event(), False
        self._error: Exception | None = None
        self._failed_in: int | None = None
        """The process, since a forked child inherits this object."""
        thread = ThreadPoolExecutor(1, "shardwise-save")
        self._written = thread.submit(self._write, queue)
        self._committed = thread.submit(self._commit, switch) if self._rank == 0 else self._written
        thread.shutdown(wait=False)
        for stage in {self._written, self._committed}:
            stage.add_done_callback(self._report)

    def wait(self) -> None:
        """Return when the path holds the new state, or raise as `sw.save` does. All ranks call it."""
        global _pending
        if _pending is self:
            _pending = None
            try:
                self._finish()
            except Exception as error:
                self._error = error
        if self._error is not None:
            raise self._error

    def _writes(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self._staging.path)

    def _finish(self) -> None:
        try:
            self._job.on_all(self._written.result)
            self._all_wrote = True
        finally:
            self._told.set()
            wait([self._committed])
        self._job.on_all(self._committed.result)

    def _marker(self, rank: int, outcome: str) -> str:
        return scratch_name(self._generation, f"{rank}.{outcome}")

    def _write(self, queue: list[Callable[[], None]]) -> None:
        try:
            queue.reverse()
            while queue:
                queue.pop()()
            (self._folder / self._marker(self._rank, "done")).touch()
        except Exception:
            queue.clear()
            with suppress(OSError):
                (self._folder / self._marker(self._rank, "failed")).touch()
            raise

    def _commit(self, switch: Callable[[], None]) -> None:
        try:
            if self._all_ranks_wrote():
                switch()
        finally:
            self._staging.release()

    def _all_ranks_wrote(self) -> bool:
        """As the ranks' files say, or `wait`, which knows sooner where a file system caches its listings."""
        done, failed = ({self._marker(r, end) for r in range(self._ranks)} for end in ("done", "failed"))
        started = time.monotonic()
        while not self._told.is_set():
            names, waited = set(os.listdir(self._folder)), time.monotonic() - started
            if len(names & (done | failed)) >= self._ranks:
                return done <= names and not failed & names
            if waited > settings.timeout:
                raise FileError(f"not all ranks had written their parts after {settings.timeout:g} s")
            self._told.wait(min(0.005 + waited / 10, _LONGEST_POLL_SECONDS))
        return self._all_wrote

    def _report(self, stage: Future[None]) -> None:
        """At once, since the program may never wait."""
        if error := stage.exception():
            self._failed_in = os.getpid()
            sys.stderr.write(f"shardwise: rank {self._rank} cannot save {self._job.path}: {error}\n")


def require_shared(path: Path) -> None:
    if not path.exists():
        raise FileError(
            f"rank {rank()} cannot see what rank 0 made; save to a file system that all ranks share"
        )


def _copied_bytes(block: Array) -> np.ndarray:
    return host_bytes(block).copy()
