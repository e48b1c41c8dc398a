"""Finding data that was computed from a call which raised on another rank, where the program went on. Pure.

An op that can raise on its data is an attempt. Each rank logs its attempts, and a tensor knows which of them
it derives from. A rank whose attempt failed tells each peer before their next swap. The peer may drop its own
result, as when the ranks have agreed to skip a batch. It must not send it: the first rank has gone on to
other work, and would answer with a block of another tensor.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterable
from contextvars import ContextVar
from typing import NamedTuple

# How far back the log and a tensor's origin reach.
REMEMBERED = 1024
_ALL_BITS = (1 << REMEMBERED) - 1

Origin = tuple[int, int]
"""A set of attempts: the newest one's serial number, and a mask whose bit i stands for that number less i."""

sending: ContextVar[Origin | None] = ContextVar("sending", default=None)
"""Of the data that the present transfer moves."""

Outcomes = dict[tuple[bytes, int], str]
"""By an attempt's digest and the count of earlier ones with that digest: its error, or an empty text."""


def merged(first: Origin | None, second: Origin | None) -> Origin | None:
    if first is None or first is second:
        return second
    if second is None:
        return first
    if first[0] < second[0]:
        first, second = second, first
    gap = first[0] - second[0]
    return first if gap >= REMEMBERED else (first[0], first[1] | (second[1] << gap) & _ALL_BITS)


class Notice(NamedTuple):
    """What became of the sender's attempts since its last swap with the receiver."""

    swap: int
    """The number of the swap that follows them."""
    outcomes: Outcomes | None
    """None if there were more than the log holds."""
    error: str
    """The latest."""


class _Attempt(NamedTuple):
    serial: int
    digest: bytes
    ranks: Collection[int]
    swaps: list[int]
    error: str


class Attempts:
    def __init__(self, rank: int, swaps: list[int]) -> None:
        self.rank, self.swaps = rank, swaps
        self.untold: dict[int, str] = {}
        """For each peer that has yet to hear of a failure here, the latest error."""
        self._log: deque[_Attempt] = deque(maxlen=REMEMBERED)
        self._count = 0
        self._forgotten = [-1] * len(swaps)
        """The swap counts of the last attempt that left the log."""
        self._failed_elsewhere: Origin | None = None
        self._failures: dict[int, tuple[int, str]] = {}

    def add(self, digest: bytes, ranks: Collection[int], error: str = "") -> Origin:
        """Log a call that all of `ranks` make, once it has run here."""
        log = self._log
        self._count += 1
        if len(log) == REMEMBERED:
            self._forgotten = log[0].swaps
        swaps = log[-1].swaps if log and log[-1].swaps == self.swaps else self.swaps.copy()
        log.append(_Attempt(self._count, digest, ranks, swaps, error))
        if error:
            self.untold |= {peer: error for peer in ranks if peer != self.rank}
        return self._count, 1

    def notices(self, peers: Iterable[int]) -> dict[int, Notice]:
        """For those of `peers` that have yet to be told, in the swap that has just begun."""
        notices = {}
        for peer in self.untold.keys() & peers:
            mine = self._since_last_swap(peer)
            outcomes = None if mine is None else {key: attempt.error for key, attempt in mine.items()}
            notices[peer] = Notice(self.swaps[peer], outcomes, self.untold.pop(peer))
        return notices

    def hear(self, peer: int, notice: Notice) -> str | None:
        """Take in a notice, in the swap that it names. Returns an error that fits no call in the log."""
        mine = self._since_last_swap(peer)
        if mine is None or notice.outcomes is None:
            return notice.error
        for key, attempt in mine.items():
            error = notice.outcomes.get(key, attempt.error)
            if error and not attempt.error:
                self._failed_elsewhere = merged(self._failed_elsewhere, (attempt.serial, 1))
                self._failures[attempt.serial] = peer, error
                if len(self._failures) > REMEMBERED:
                    del self._failures[next(iter(self._failures))]
            if bool(error) != bool(attempt.error):
                # Here the two programs part, so later attempts with equal keys need not be the same call.
                return None
        # As with a MemoryError: any op can raise one, and most are logged only where they do.
        return next((error for key, error in notice.outcomes.items() if error and key not in mine), None)

    def spoiled(self, origin: Origin | None) -> tuple[int, str] | None:
        """The rank and the error, if `origin` holds an attempt that failed there and not here."""
        failed = self._failed_elsewhere
        if origin is None or failed is None or abs(origin[0] - failed[0]) >= REMEMBERED:
            return None
        newest = min(origin[0], failed[0])
        shared = origin[1] >> (origin[0] - newest) & failed[1] >> (failed[0] - newest)
        return self._failures.get(newest + 1 - shared.bit_length()) if shared else None

    def _since_last_swap(self, peer: int) -> dict[tuple[bytes, int], _Attempt] | None:
        earlier_swaps = self.swaps[peer] - 1
        if self._forgotten[peer] == earlier_swaps:
            return None
        recent = []
        for attempt in reversed(self._log.copy()):
            if attempt.swaps[peer] != earlier_swaps:
                break
            if peer in attempt.ranks:
                recent.append(attempt)
        counts: Counter[bytes] = Counter()
        keyed = {}
        for attempt in reversed(recent):
            keyed[attempt.digest, counts[attempt.digest]] = attempt
            counts[attempt.digest] += 1
        return keyed
