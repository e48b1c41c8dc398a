"""Trading time for memory: forget a function's activations, and compute them again in `backward`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from shardwise.errors import UsageError
from shardwise.runtime import tape
from shardwise.runtime.mode import mode, switched
from shardwise.runtime.tape import Node
from shardwise.runtime.tensor import DistTensor


def recompute(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`function(*args, **options)`, keeping only the arguments for `backward`, which calls it once more.

    Random draws repeat. Other tensors that the function reads, such as parameters, must not change
    before `backward`.
    """
    if not mode.records_grad:
        return function(*args, **options)
    return _Region(function, args, options).first_run()


class _Region:
    """The first run's nodes stay in the graph, and borrow their gradient functions from the second run's."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.function = function
        self.args, self.options = args, options
        self.draws: list[Any] = []
        self.names: list[str] = []
        self.gradients: dict[int, Any] = {}

    def first_run(self) -> Any:
        result, nodes = self._run()
        self.names = [node.name for node in nodes]
        for index, node in enumerate(nodes):
            node.gradient = partial(self._gradient, index)
        return result

    def _run(self) -> tuple[Any, list[Node]]:
        start, args, options = tape.now(), self.args, self.options
        self.args, self.options = list(map(_alias, args)), {key: _alias(arg) for key, arg in options.items()}
        with tape.remembering(self.draws), switched(records_grad=True):
            result = self.function(*args, **options)
        nodes: set[Node] = set()
        slots = [tensor._slot for tensor in _tensors_in(result)]
        while slots:
            node = getattr(slots.pop(), "node", None)
            if node is not None and node.order > start and node not in nodes:
                nodes.add(node)
                slots += node.inputs
        return result, sorted(nodes, key=lambda node: node.order)

    def _gradient(self, index: int, gradients: Any) -> Any:
        if index not in self.gradients:
            nodes = self._run()[1]
            if [node.name for node in nodes] != self.names:
                raise UsageError("a function under recompute() ran other ops the second time than the first")
            self.gradients = {at: node.gradient for at, node in enumerate(nodes[: index + 1])}
        return self.gradients.pop(index)(gradients)


def _alias(value: Any) -> Any:
    """The tensor as it is now, whatever is later assigned to it or reduced in it."""
    if not isinstance(value, DistTensor):
        return value
    alias = value.detach()
    alias._slot = value._slot
    return alias


def _tensors_in(value: Any) -> Iterator[DistTensor]:
    if isinstance(value, DistTensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
