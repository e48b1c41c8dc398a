"""A trace made ready to run again: it finds the tensors of each call, and puts the results in place."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import device_of, to_device
from shardwise.comm.world import rank
from shardwise.errors import UsageError
from shardwise.graph.executor import Executor
from shardwise.graph.passes.simplify import optimize
from shardwise.graph.program import NO_DATA, Value
from shardwise.graph.trace import Trace, Tree
from shardwise.graph.trees import flatten, unflatten
from shardwise.layout import TensorSpec
from shardwise.runtime.tape import Slot
from shardwise.runtime.tensor import DistTensor


class Replay:
    """Holds no argument and no gradient, and other tensors only weakly."""

    def __init__(self, trace: Trace) -> None:
        if any(type(held.block) is Value for held in trace.held):
            raise UsageError(NO_DATA)
        self.program = optimize(trace.program)
        self.execute = Executor(self.program)
        self.surroundings, self.plain, self.tape = trace.surroundings, trace.plain, trace.tape
        self.feeds = [
            (produce, value.spec, rank() in value.spec.mesh) for value, produce in trace.feeds.items()
        ]
        self.changed, self.left, self.fresh, self.result = (
            trace.changed,
            trace.left,
            trace.fresh,
            trace.result,
        )

        count = len(trace.arguments)
        self.argument_slots = {held.slot: i for i, held in enumerate(trace.held[:count]) if held.slot}
        place = {held: index for index, held in enumerate(trace.held)}
        self.size = len(place)
        self.gradients = [
            (self._owner(slot), found.structure, [(place[part], part.spec) for part in found.parts])
            for slot, found in trace.gradients.items()
            if found.was_read
        ]
        self.written = [(self._owner(slot), tree) for slot, tree in trace.written.items()]
        self.unread = [self._owner(slot) for slot, found in trace.gradients.items() if not found.was_read]
        found_anew = {*range(count), *(index for _, _, parts in self.gradients for index, _ in parts)}
        self.captured = [
            (index, weakref.ref(held.tensor), held.spec, held.slot)
            for held, index in place.items()
            if index not in found_anew
        ]
        # A tensor that the function also reaches by name must stay that very tensor.
        self.pinned = [
            (index, weakref.ref(held.tensor))
            for held, index in place.items()
            if index in found_anew and id(held.tensor) in self.surroundings.names
        ]
        read = self.program.readers()
        self.replaced = [index for index, _, _ in self.changed if trace.held[index].value in read]
        self.new_slots = [(i, slot) for i, _, slot in self.changed if slot is not trace.held[i].slot]
        if not self.tape.nodes:
            self.argument_slots = {}

    def _owner(self, slot: Slot) -> Slot | int:
        return self.argument_slots.get(slot, slot)

    def bind(self, arguments: list[DistTensor]) -> list[Any] | None:
        """The tensors that this call's inputs come from; None if the program does not fit them."""
        tensors: list[Any] = arguments + [None] * (self.size - len(arguments))
        for index, reference, spec, slot in self.captured:
            tensor = tensors[index] = reference()
            if tensor is None or tensor._spec is not spec or tensor._slot is not slot:
                return None
        for owner, structure, parts in self.gradients:
            found, found_structure = flatten(_slot(owner, tensors).grad)
            if found_structure != structure:
                return None
            for tensor, (index, spec) in zip(found, parts, strict=True):
                tensors[index] = tensor
                if tensor._spec is not spec:
                    return None
        if any(tensors[index] is not reference() for index, reference in self.pinned):
            return None
        if len(set(map(id, tensors))) != self.size or self.surroundings.changed():
            return None
        return tensors

    def run(self, tensors: list[Any], arrays: list[np.ndarray]) -> Any:
        self.plain.arrays = arrays
        blocks = [tensor._block for tensor in tensors]
        blocks += [_block(produce(), spec, is_held) for produce, spec, is_held in self.feeds]
        # Blocks that are about to be replaced are let go, so that their memory can be reused.
        for owner in self.unread:
            _slot(owner, tensors).grad = None
        for index in self.replaced:
            tensors[index]._block = None
        try:
            outputs = iter(self.execute(blocks))
        except BaseException as error:
            self._salvage(tensors, blocks, error)
            raise
        for index, spec, _ in self.changed:
            tensors[index]._block, tensors[index]._spec = next(outputs), spec
        for index, slot in self.new_slots:
            tensors[index]._slot = slot
        return self._hand_over(tensors, outputs)

    def _hand_over(self, tensors: list[Any], outputs: Iterator[Any]) -> Any:
        for tensor in self.left:
            tensor._block = next(outputs)
        fresh = [DistTensor(next(outputs), spec) for spec, _ in self.fresh]
        if self.tape.nodes:
            slots = self.tape.copy(outputs, {s: tensors[i]._slot for s, i in self.argument_slots.items()})
            for tensor, (_, slot) in zip(fresh, self.fresh, strict=True):
                tensor._slot = slot and slots[slot]
        everything = tensors + self.left + fresh

        def built(tree: Tree) -> Any:
            return unflatten(tree.structure, map(everything.__getitem__, tree.leaves))

        for owner, tree in self.written:
            _slot(owner, tensors).grad = built(tree)
        return built(self.result)

    def _salvage(self, tensors: list[Any], blocks: list[Any], error: BaseException) -> None:
        """After a failed run, each tensor has its old value or, if that is gone, its new one."""
        outputs = self.execute.outputs(blocks)
        for (index, spec, _), block in zip(self.changed, outputs, strict=False):
            tensor = tensors[index]
            if tensor._block is not None or rank() not in spec.mesh:
                continue
            if blocks[index] is not None:
                tensor._block = blocks[index]
            elif block is not None:
                tensor._block, tensor._spec = block, spec
            else:
                tensor._block = Value(spec)
                error.add_note(f"The compiled function was updating a {spec} tensor, which is now lost.")


def _slot(owner: Slot | int, tensors: list[Any]) -> Slot:
    return tensors[owner]._slot if isinstance(owner, int) else owner


def _block(numbers: Any, spec: TensorSpec, is_held: bool) -> Any:
    if not is_held:
        return None
    is_small = spec.nbytes < buffers.POOLED_BYTES and device_of(numbers) == "cpu"
    block = np.array(numbers, spec.dtype, order="C") if is_small else buffers.copy(numbers, spec.dtype)
    return block if is_small and spec.device == "cpu" else to_device(block, spec.device)
