"""Trading time for memory: forget a function's activations, and compute them again in `backward`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwise.errors import UsageError
from shardwise.nn.snapshot import Snapshot
from shardwise.runtime import tape
from shardwise.runtime.access import history_of
from shardwise.runtime.mode import mode, switched
from shardwise.runtime.tape import Slot, TapeEntry
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import leaves, mapped


def recompute(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`function(*args, **options)`, keeping only the arguments for `backward`, which calls it once more.

    The second call finds tensors and modules as the first did, and what it does to them is undone. Random
    draws repeat.
    """
    if not mode.records_grad:
        return function(*args, **options)
    return _Region(function, args, options).first_run(args, options)


class _Region:
    """The first run's entries stay on the tape, and borrow their gradient functions from the second's."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.function = function
        # The caller may refill a plain array, such as a mask, for the next batch.
        self.arguments = mapped(np.ndarray.copy, (args, options), np.ndarray)
        self.snapshot = Snapshot(function, self.arguments)
        self.start = tape.now()
        self.draws: list[Any] = []
        self.names: list[str] = []
        self.sources: list[tuple[Slot, int]] = []
        self.gradients: dict[int, Any] = {}

    def first_run(self, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        result, entries, self.sources = self._run(args, options)
        self.snapshot.settle()
        self.names = [entry.name for entry in entries]
        for index, entry in enumerate(entries):
            entry.gradient = partial(self._gradient, index)
        return result

    def _run(
        self, args: Sequence[Any], options: Mapping[str, Any]
    ) -> tuple[Any, list[TapeEntry], list[tuple[Slot, int]]]:
        """The result, its entries, and the older tensors that they read, each with its count of writes."""
        start = tape.now()
        with tape.remembering(self.draws), switched(records_grad=True):
            result = self.function(*args, **options)
        entries: set[TapeEntry] = set()
        stack = list(map(history_of, leaves(result, DistTensor)))
        while stack:
            entry = stack.pop()
            if entry is not None and entry.order > start and entry not in entries:
                entries.add(entry)
                stack += [slot.entry for slot in entry.inputs if slot is not None]
        in_order = sorted(entries, key=lambda entry: entry.order)
        sources = [
            (slot, 0 if slot.entry or slot in self.snapshot.leaves else slot.writes)
            for entry in in_order
            for slot in entry.inputs
            if slot is not None and (slot.entry or slot).order < self.start
        ]
        return result, in_order, sources

    def _gradient(self, index: int, gradients: Any) -> Any:
        if index not in self.gradients:
            with self.snapshot.restored():
                _, entries, sources = self._run(*self.arguments)
            if [entry.name for entry in entries] != self.names:
                raise UsageError("a function under recompute() ran other ops the second time than the first")
            if sources != self.sources:
                raise UsageError(
                    "a tensor that a function under recompute() reads has changed, or was replaced, before "
                    "backward(); pass it to the function as an argument"
                )
            self.gradients = {at: entry.gradient for at, entry in enumerate(entries[: index + 1])}
        return self.gradients.pop(index)(gradients)
