"""Switches that hold for every op in this process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from shardwise.layout import TensorSpec

if TYPE_CHECKING:
    from shardwise.runtime.call import Call


class Tracer(Protocol):
    """Takes the place of execution. While one is set, a tensor's block is whatever the tracer returned."""

    def run(
        self, call: Call, operands: tuple[Any, ...], attrs: dict[str, Any]
    ) -> tuple[list[Any], list[Any]]:
        """Stands for `Call.run`: the blocks of the resharded inputs, and of the outputs."""

    def constant(self, array: Any, spec: TensorSpec) -> Any:
        """The block of a tensor made from the plain array `array`, which holds the whole value."""

    def live(self, produce: Callable[[], Any], spec: TensorSpec) -> Any:
        """The block of a small replicated tensor whose value is `produce()`, called anew for each run."""


class _Mode:
    __slots__ = ("implicit_comm", "records_grad", "tracer")

    def __init__(self) -> None:
        self.records_grad = True
        self.implicit_comm = True
        self.tracer: Tracer | None = None


mode = _Mode()


@contextmanager
def switched(**switches: Any) -> Iterator[None]:
    before = {name: getattr(mode, name) for name in switches}
    for name, value in switches.items():
        setattr(mode, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(mode, name, value)


def no_grad() -> AbstractContextManager[None]:
    """Ops inside are not recorded for `backward`. Also works as a decorator."""
    return switched(records_grad=False)


def no_implicit_comm() -> AbstractContextManager[None]:
    """An op inside that would move its inputs between ranks raises instead. `reshard` still works."""
    return switched(implicit_comm=False)
