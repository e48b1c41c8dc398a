"""`backward` through the result of a compiled function."""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterator, Sequence
from types import CellType, FunctionType
from typing import Any

from shardwise.graph.program import Value
from shardwise.layout import TensorSpec
from shardwise.runtime.tape import Node, Slot
from shardwise.runtime.tensor import DistTensor


class SavedTape:
    """The tape that tracing left. Each run hands out a copy whose gradients read that run's blocks."""

    def __init__(self, roots: Sequence[Slot], made: set[Slot], made_tensors: set[int]) -> None:
        found: dict[Node, None] = {}
        self.slots: set[Slot] = set()
        stack = list(roots)
        while stack:
            slot = stack.pop()
            if slot in made and slot not in self.slots:
                self.slots.add(slot)
                if slot.node is not None:
                    found[slot.node] = None
                    stack += filter(None, slot.node.inputs)
        self.nodes = sorted(found, key=lambda node: node.order)
        if any(node.gradient is None for node in self.nodes):
            # The function ran `backward` itself.
            self.nodes, self.slots = [], set()
        self.saved = [
            [(t, t._spec) for t in _tensors_in(node.gradient, set()) if id(t) in made_tensors]
            for node in self.nodes
        ]
        self.values: list[Value] = [tensor._block for saved in self.saved for tensor, _ in saved]
        self._filled: list[tuple[DistTensor, TensorSpec]] = []

    def copy(self, blocks: Iterator[Any], outside: dict[Slot, Slot | None]) -> dict[Slot, Slot | None]:
        """The new slot for each of the tape's. `outside` does the same for the arguments'."""
        nodes = {
            node: Node(
                node.name,
                functools.partial(self._gradient, node, saved, [next(blocks) for _ in saved]),
                node.inputs,
                node.outputs,
            )
            for node, saved in zip(self.nodes, self.saved, strict=True)
        }
        slots = outside | {s: Slot(s.spec, s.node and nodes[s.node], s.index) for s in self.slots}
        for node in nodes.values():
            node.inputs = [slot and slots.get(slot, slot) for slot in node.inputs]
        return slots

    def _gradient(
        self, node: Node, saved: list[tuple[DistTensor, TensorSpec]], blocks: list[Any], gradients: Any
    ) -> Any:
        for tensor, _ in self._filled:
            tensor._block = None
        self._filled = saved
        for (tensor, spec), block in zip(saved, blocks, strict=True):
            tensor._block, tensor._spec = block, spec
        assert node.gradient is not None
        return node.gradient(gradients)


def _tensors_in(holder: Any, seen: set[int]) -> Iterator[DistTensor]:
    if id(holder) in seen:
        return
    seen.add(id(holder))
    if isinstance(holder, DistTensor):
        yield holder
    elif isinstance(holder, FunctionType | CellType | functools.partial | list | tuple | dict):
        for part in (
            holder.__closure__ or () if isinstance(holder, FunctionType) else gc.get_referents(holder)
        ):
            yield from _tensors_in(part, seen)
