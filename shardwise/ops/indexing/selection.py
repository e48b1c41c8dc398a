"""Finding where sorted slices that are spread over ranks pass given places of their joint order.

Each rank's part of a 1-D slice is a row of its matrix. Equal values are in the order of their ranks. Each
question has one rank that answers it. In each round, the others send that rank evenly spaced samples of the
window in which their cut may still lie, and get back a narrower window.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shardwise.backend.devices import Array, array_module, to_device
from shardwise.comm.routing import Router, lengths_of, spans_of
from shardwise.layout import parts


def _sample_count(longest: int) -> int:
    return 15 if longest < 2**16 else 63


def expected_exchanges(longest: int, questions: int, ranks: int, itemsize: int) -> list[float]:
    """The bytes from each other rank in each exchange. A round keeps about two samples' gaps."""
    samples, each = _sample_count(longest), math.ceil(questions / ranks)
    rounds = 1 + math.ceil(math.log(max(longest / samples, 1), (samples + 1) / 2))
    return [each * samples * itemsize, each * 3 * np.min_scalar_type(longest).itemsize] * rounds


def _marks(widths: np.ndarray, samples: int) -> np.ndarray:
    """How many elements of a window lie up to each sample. In a short window, some samples repeat."""
    return np.arange(1, samples + 1) * (widths[..., None] + 1) // (samples + 1)


def _narrowed(
    samples: np.ndarray, low: np.ndarray, high: np.ndarray, wanted: np.ndarray
) -> tuple[Array, Array]:
    """New windows. The axes are question, rank and sample."""
    widths, flat = high - low, (len(samples), math.prod(samples.shape[1:]))
    marks = _marks(widths, samples.shape[2])
    steps = np.diff(marks, axis=2, prepend=0)
    order = samples.reshape(flat).argsort(axis=1, kind="stable")
    # At least this many elements of the windows lie up to each sample, and at most a gap a rank more.
    fewest = np.empty(flat, np.int64)
    np.put_along_axis(fewest, order, np.take_along_axis(steps.reshape(flat), order, 1).cumsum(axis=1), 1)
    spare = (wanted - low.sum(axis=1))[:, None, None] - fewest.reshape(samples.shape)
    gaps = (widths // (samples.shape[2] + 1)).sum(axis=1)[:, None, None]
    before = np.where((steps > 0) & (spare >= gaps), marks, 0).max(axis=2)
    after = np.where((steps > 0) & (spare < 0), marks - 1, widths[..., None]).min(axis=2)
    return low + before, low + after


class Selection:
    """`cuts[slice, k]` of this rank's elements are among the first `wanted[slice, k]` of the whole slice."""

    def __init__(self, router: Router, slices: Array, lengths: Sequence[int], wanted: np.ndarray) -> None:
        self._router, self._slices, self._lengths = router, slices, np.array(lengths)
        self._rows = np.arange(wanted.size)[:, None] // max(wanted.shape[1], 1)
        self._spans = spans_of(list(map(len, parts(wanted.size, router.size))))
        mine, count = wanted.reshape(-1)[self._spans[router.index]], _sample_count(max(lengths))
        lows = np.zeros((len(mine), router.size), np.int64)
        highs = lows + self._lengths
        low, high = np.zeros(wanted.size, np.int64), np.full(wanted.size, slices.shape[1])
        while True:
            samples = self._asked(low[:, None] + _marks(high - low, count) - 1)
            lows, highs = _narrowed(samples, lows, highs, mine)
            is_open = np.broadcast_to((lows < highs).any(axis=1, keepdims=True), lows.shape)
            windows = np.stack([lows.T, highs.T, is_open.T], axis=2).reshape(-1, 3)
            answers = [windows.astype(np.min_scalar_type(max(lengths)))]
            (windows,), _ = router.send(answers, spans_of([len(mine)] * router.size), lengths_of(self._spans))
            low, high, is_open = windows.T.astype(np.int64)
            if not is_open.any():
                break
        self._all_cuts, self.cuts = lows, low.reshape(wanted.shape)

    def _asked(self, positions: np.ndarray) -> np.ndarray:
        """Every rank's elements at its `positions`, for the questions that this rank answers."""
        router, slices, xp = self._router, self._slices, array_module(self._slices)
        values = np.zeros(positions.shape, slices.dtype)
        if slices.size:
            places = self._rows * slices.shape[1] + positions.clip(0, slices.shape[1] - 1)
            values = to_device(slices.reshape(-1)[xp.asarray(places)], "cpu")
        count = lengths_of(self._spans)[router.index]
        (values,), _ = router.send([values], self._spans, [count] * router.size)
        return values.reshape(router.size, count, positions.shape[1]).swapaxes(0, 1)

    def neighbours(self) -> np.ndarray:
        """The last value before each cut and the first after it, on all ranks. No cut may be at the start.

        At the end of a slice, both are its last value.
        """
        before, after = np.moveaxis(self._asked(self.cuts.reshape(-1, 1) + np.array([-1, 0])), 2, 0)
        has_before, has_after = self._all_cuts > 0, self._all_cuts < self._lengths
        ends = np.sort(np.concatenate([before, after], axis=1), axis=1)
        last = np.sort(np.where(has_before, before, ends[:, :1]), axis=1)[:, -1]
        first = np.sort(np.where(has_after, after, ends[:, -1:]), axis=1)[:, 0]
        pairs = np.stack([last, np.where(has_after.any(axis=1), first, last)], axis=1)
        (pairs,), _ = self._router.gather([pairs], lengths_of(self._spans))
        return pairs.reshape(*self.cuts.shape, 2)
