"""Trading time for memory: forget a function's activations, and compute them again in `backward`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from shardwise.errors import UsageError
from shardwise.runtime import tape
from shardwise.runtime.access import alias, history_of
from shardwise.runtime.mode import mode, switched
from shardwise.runtime.tape import TapeEntry
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import leaves


def recompute(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`function(*args, **options)`, keeping only the arguments for `backward`, which calls it once more.

    Random draws repeat. Other tensors that the function reads, such as parameters, must not change
    before `backward`.
    """
    if not mode.records_grad:
        return function(*args, **options)
    return _Region(function, args, options).first_run()


class _Region:
    """The first run's entries stay on the tape, and borrow their gradient functions from the second's."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.function = function
        self.args, self.options = args, options
        self.draws: list[Any] = []
        self.names: list[str] = []
        self.gradients: dict[int, Any] = {}

    def first_run(self) -> Any:
        result, entries = self._run()
        self.names = [entry.name for entry in entries]
        for index, entry in enumerate(entries):
            entry.gradient = partial(self._gradient, index)
        return result

    def _run(self) -> tuple[Any, list[TapeEntry]]:
        start, args, options = tape.now(), self.args, self.options
        self.args, self.options = list(map(_kept, args)), {key: _kept(arg) for key, arg in options.items()}
        with tape.remembering(self.draws), switched(records_grad=True):
            result = self.function(*args, **options)
        entries: set[TapeEntry] = set()
        stack = list(map(history_of, leaves(result, DistTensor)))
        while stack:
            entry = stack.pop()
            if entry is not None and entry.order > start and entry not in entries:
                entries.add(entry)
                stack += [slot.entry for slot in entry.inputs if slot]
        return result, sorted(entries, key=lambda entry: entry.order)

    def _gradient(self, index: int, gradients: Any) -> Any:
        if index not in self.gradients:
            entries = self._run()[1]
            if [entry.name for entry in entries] != self.names:
                raise UsageError("a function under recompute() ran other ops the second time than the first")
            self.gradients = {at: entry.gradient for at, entry in enumerate(entries[: index + 1])}
        return self.gradients.pop(index)(gradients)


def _kept(value: Any) -> Any:
    return alias(value) if isinstance(value, DistTensor) else value
