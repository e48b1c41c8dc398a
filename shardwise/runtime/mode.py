"""Switches that hold for every op of a thread, and scopes that change them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from shardwise.comm import log
from shardwise.comm.background import finish_all
from shardwise.errors import UsageError
from shardwise.runtime.interpreter import EAGER, Interpreter


class _Mode(threading.local):
    def __init__(self) -> None:
        self.records_grad = True
        self.implicit_comm = True
        self.released_layouts = True
        """Whether functions that once took the fallback still replicate their results: `ops/released.py`."""
        self.uses_rings = True
        """Off for a planner's rough prices: a gather sends the same bytes in far fewer ops."""
        self.interpreter: Interpreter = EAGER
        self.draw_logs: list[tuple[list[Any], Iterator[Any]]] = []
        """One for each function under `recompute` that is running."""
        self.local_reads: dict[bool, Any] = {}
        """Since `backward`, the last `.local` of a leaf, and of another tensor, that needs a gradient."""
        self.journal: Callable[[Any], None] | None = None
        """While a function is planned, it notes what to put back."""


mode = _Mode()


@contextmanager
def switched(**switches: Any) -> Iterator[None]:
    before = {name: getattr(mode, name) for name in switches}
    vars(mode).update(switches)
    try:
        yield
    finally:
        vars(mode).update(before)


def no_grad() -> AbstractContextManager[None]:
    """Ops inside are not recorded for `backward`. Also works as a decorator."""
    return switched(records_grad=False)


def no_implicit_comm() -> AbstractContextManager[None]:
    """An op inside that would move its inputs between ranks raises instead. `reshard` still works."""
    return switched(implicit_comm=False)


@contextmanager
def comm_log() -> Iterator[log.CommLog]:
    """Record this rank's transfers inside the `with` block."""
    mode.interpreter.cut()
    finish_all()
    with log.comm_log() as transfers:
        try:
            yield transfers
        finally:
            mode.interpreter.cut()
            finish_all()


def before_change(state: Any) -> None:
    """Call it before a tensor, slot, optimizer or generator changes, so that the planners can undo that."""
    if mode.journal is not None:
        mode.journal(state)


def require_values(what: str) -> None:
    """For code that reads blocks or talks to other ranks by itself, after all that was put off."""
    if not mode.interpreter.has_values:
        raise UsageError(
            f"{what} needs a tensor's value, which is not known while a function is planned and has no data; "
            "plan the part of it that reads none, or choose between values with np.where"
        )
    mode.interpreter.cut()
