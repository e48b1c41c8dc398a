"""Threads may make transfers one at a time, and in the same order on all ranks."""

from __future__ import annotations

import math
import threading
import traceback
from collections.abc import Iterable

from shardwise.comm.background import caller

# The workers of a pool stand in for each other, so which of them runs a task means nothing.
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")


class Turns:
    def __init__(self) -> None:
        self.turn = threading.RLock()
        """Held by the thread that is in a transfer. A signal handler may make another inside it."""
        self.listening = threading.Lock()
        """Held around `turn` by a thread that takes it only to listen for faults."""
        self.collision: str | None = None
        """Says which thread found `turn` taken."""
        self._elders: dict[int, frozenset[threading.Thread]] = {}
        """For each peer, the threads that were started before the one which last swapped with it."""
        self._mine = threading.local()

    def take(self) -> None:
        """For a thread that could not have the turn at once."""
        with self.listening:
            if self.turn.acquire(blocking=False):
                return
            self.collision = f"thread {threading.current_thread().name!r} began a transfer during another's"
        self.turn.acquire()

    def gone_back(self, peers: Iterable[int]) -> set[int]:
        """Those of `peers` whose last swap was with a thread that was started after this one.

        Ranks whose threads take turns in different orders do not find the same. Names and numbers of threads
        would not do: they also differ where all is well.
        """
        me, mine = caller(), self._mine
        if not hasattr(mine, "elders"):
            mine.elders = None if _is_pool_worker() else _started_before(me)
        if mine.elders is None:
            return set()
        back = {peer for peer in peers if me in self._elders.get(peer, ())}
        self._elders.update(dict.fromkeys(peers, mine.elders))
        return back


def _is_pool_worker() -> bool:
    return any(frame.f_globals.get("__name__") in _POOLS for frame, _ in traceback.walk_stack(None))


def _started_before(thread: threading.Thread) -> frozenset[threading.Thread]:
    def age(thread: threading.Thread) -> float:
        return 0 if thread is threading.main_thread() else thread.native_id or math.inf

    return frozenset(other for other in threading.enumerate() if age(other) < age(thread))
