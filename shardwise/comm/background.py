"""Transfers that run while the main thread computes.

MPI moves a message only while something calls it, so one thread runs the started transfers, through the same
code as any other. They keep their order, and one that is not started this way first waits for them all. So a
peer cannot tell whether a rank overlaps, and each rank decides that for itself.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from shardwise.comm.log import made_at, user_source
from shardwise.errors import CommError

# A poll takes the core from the arithmetic. In this time 10 Gbit/s fill about half of a socket's buffer.
_POLL_SECONDS = 0.001

in_flight: deque[Flight] = deque()
"""Started and not finished, oldest first. It is empty outside `overlapping`."""
os.register_at_fork(after_in_child=in_flight.clear)


class Flight:
    """Starts `transfer`, a function that makes one. For the main thread."""

    def __init__(self, transfer: Callable[[], Any]) -> None:
        context = copy_context()
        context.run(made_at.set, user_source())
        self._transfer: Any = partial(context.run, transfer)
        self._result: Any = None
        self._has_run, self._is_finished = threading.Event(), False
        if _worker.ident is None:
            _worker.start()
        in_flight.append(self)
        _worker.queue.put(self)

    def finish(self) -> Any:
        """Wait for it, and hand over its result."""
        if not self._is_finished:
            self._finish_in_order()
        result, self._result = self._result, None
        return result

    def _finish_in_order(self) -> None:
        self._wait()
        error = _worker.error
        if error is not None:
            in_flight[-1]._wait()
            _worker.error = None
        while in_flight and (error is not None or not self._is_finished):
            in_flight.popleft()._is_finished = True
        if error is not None:
            raise error

    def _wait(self) -> None:
        if not self._has_run.is_set():
            _worker.awaited_since = time.perf_counter()
            _worker.is_awaited.set()
            try:
                self._has_run.wait()
            finally:
                _worker.is_awaited.clear()

    def _run(self) -> None:
        try:
            # As in a program without overlap, no transfer follows one that failed.
            if _worker.error is None:
                self._result = self._transfer()
        except BaseException as error:
            _worker.error = error
        # The operands must be free again before anyone asks whether they may be overwritten.
        self._transfer = None
        self._has_run.set()


class _Worker(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="shardwise transfers", daemon=True)
        self.queue: SimpleQueue[Flight] = SimpleQueue()
        self.is_awaited, self.awaited_since = threading.Event(), 0.0
        self.error: BaseException | None = None
        self.interruption: BaseException | None = None

    def run(self) -> None:
        while True:
            self.queue.get()._run()


_worker = _Worker()


def caller() -> threading.Thread:
    """The thread whose transfer this one is making."""
    thread = threading.current_thread()
    return threading.main_thread() if thread is _worker else thread


def finish_all() -> None:
    if in_flight and threading.current_thread() is threading.main_thread():
        in_flight[-1]._finish_in_order()


@contextmanager
def overlapping() -> Iterator[None]:
    """Transfers that start inside have ended when it does. Ctrl-C and `sys.exit` break them off."""
    try:
        try:
            yield
        except Exception:
            finish_all()
            raise
        finish_all()
    except BaseException as error:
        if in_flight and threading.current_thread() is threading.main_thread():
            _worker.interruption = error
            try:
                finish_all()
            except CommError:
                pass
            finally:
                _worker.interruption = None
        raise


def rested() -> bool:
    """Between two polls: leave the core to the main thread for a moment, if that has other work."""
    if threading.current_thread() is not _worker:
        return False
    if _worker.interruption is not None:
        raise CommError(f"{type(_worker.interruption).__name__} in the main thread")
    return not _worker.is_awaited.wait(_POLL_SECONDS)


def hidden_until() -> float:
    """Up to which time the main thread did not have to wait for what this thread has just done."""
    if threading.current_thread() is not _worker:
        return 0.0
    return _worker.awaited_since if _worker.is_awaited.is_set() else time.perf_counter()
