"""What the forward pass leaves behind for `backward`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.layout import TensorSpec
from shardwise.runtime.mode import mode

_clock = itertools.count()


def now() -> int:
    """Less than the `order` of every entry that is recorded later."""
    return next(_clock)


class TapeEntry:
    """One recorded call. Every rank records the same ones in the same order."""

    __slots__ = ("gradient", "inputs", "name", "order", "outputs")

    def __init__(
        self,
        name: str,
        gradient: Callable[[Any], Any],
        inputs: list[Slot | None],
        outputs: tuple[TensorSpec | None, ...],
    ) -> None:
        self.name = name
        self.gradient: Callable[[Any], Any] | None = gradient
        """From the outputs' gradients to the inputs'. Dropped after use, with the tensors it holds."""
        self.inputs = inputs
        self.outputs = outputs
        self.order = next(_clock)


class Slot:
    """Where a tensor's gradient goes: to an output of an entry or, for a leaf, to `grad`."""

    __slots__ = (
        "__weakref__",
        "entry",
        "grad",
        "grad_dtype",
        "index",
        "is_frozen",
        "order",
        "reduce_dtype",
        "spec",
        "writes",
    )

    def __init__(self, spec: TensorSpec, entry: TapeEntry | None = None, index: int = 0) -> None:
        self.spec = spec
        self.entry = entry
        self.index = index
        self.grad: Any = None
        self.grad_dtype: np.dtype = spec.dtype
        if entry is None:
            self.order = next(_clock)
            self.is_frozen = False
            self.reduce_dtype: np.dtype | None = None
            """What the gradient's terms are rounded to before they travel."""
            self.writes = 0
            """How often the leaf's value has changed."""


@dataclass(frozen=True)
class Accumulable:
    """A gradient that can also be added straight onto an earlier one, with no temporary of its size."""

    compute: Callable[[], Any]
    add_to: Callable[[Any], Any | None]
    """The sum, which may reuse the argument's memory; None if that takes traffic or another dtype."""

    def __call__(self) -> Any:
        return self.compute()


def remembered(draw: Callable[[], Any]) -> Any:
    """`draw()`, except that a function which is being recomputed gets what it got the first time."""
    logs = mode.draw_logs
    if not logs:
        return draw()
    # The innermost function that has been here before knows the answer.
    for depth in reversed(range(len(logs))):
        if (value := next(logs[depth][1], None)) is not None:
            break
    else:
        depth, value = -1, draw()
    for log, _ in logs[depth + 1 :]:
        log.append(value)
    return value


@contextmanager
def remembering(log: list[Any]) -> Iterator[None]:
    """Inside, `remembered` gives the entries of `log`, and then adds new ones to it."""
    mode.draw_logs.append((log, iter(tuple(log))))
    try:
        yield
    finally:
        mode.draw_logs.pop()
