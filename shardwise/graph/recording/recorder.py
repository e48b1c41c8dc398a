"""The tracer: turns ops into nodes, and notices every tensor and gradient that a function touches."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardwise.comm.log import user_source
from shardwise.graph.arrays import PlainArguments
from shardwise.graph.program import Node, Value, expand, internal_op, local_node
from shardwise.graph.trees import flatten, unflatten
from shardwise.layout import TensorSpec
from shardwise.runtime.call import Call
from shardwise.runtime.cost import DENSE_VIEW
from shardwise.runtime.mode import mode, switched
from shardwise.runtime.tape import Slot, is_remembering
from shardwise.runtime.tensor import DistTensor

_BLOCK, _GRAD = vars(DistTensor)["_block"], vars(Slot)["grad"]
_UNSET = object()

_relabel = internal_op("relabel", lambda block: block, DENSE_VIEW)


@dataclass(eq=False)
class Held:
    """A tensor from outside the function, as it was found."""

    tensor: DistTensor
    block: Any
    spec: TensorSpec
    slot: Slot | None
    value: Value

    @property
    def has_changed(self) -> bool:
        tensor = self.tensor
        return (
            tensor._block is not self.value or tensor._spec is not self.spec or tensor._slot is not self.slot
        )


@dataclass(eq=False)
class HeldGradient:
    """The `.grad` of a leaf from outside, as it was found. Without a structure, it was only overwritten."""

    gradient: Any
    structure: Any = _UNSET
    parts: tuple[Held, ...] = ()

    @property
    def was_read(self) -> bool:
        return self.structure is not _UNSET


class Recorder:
    """While it records, outside tensors hold Values. `restore` gives them their blocks back."""

    def __init__(self, plain: PlainArguments) -> None:
        self.plain = plain
        self.nodes: list[Node] = []
        self.held: dict[int, Held] = {}
        self.gradients: dict[Slot, HeldGradient] = {}
        self.feeds: dict[Value, Callable[[], Any]] = {}
        self.constants: list[tuple[Value, Any, Any]] = []
        self.made: dict[int, tuple[weakref.ref[DistTensor], Any]] = {}
        """The tensors that the function made, each with its first block."""
        self.made_slots: set[Slot] = set()
        self.shares_gradient = False
        """Whether one tensor was reached both as a `.grad` and in another way."""

    def run(
        self, call: Call, operands: tuple[Any, ...], attrs: dict[str, Any]
    ) -> tuple[list[Any], list[Any]]:
        source = user_source()
        values = [self._value(o, source) if isinstance(o, DistTensor) else o for o in operands]
        for node in expand(call, values, attrs, source):
            node.is_recomputed = is_remembering()
            self.nodes.append(node)
        return list(node.outputs if node.is_reshard else node.operands), list(node.outputs)

    def constant(self, array: Any, spec: TensorSpec) -> Value:
        if produce := self.plain.claim(array):
            return self.live(produce, spec)
        snapshot = array.copy()
        value = self.live(lambda: snapshot, spec)
        self.constants.append((value, array, snapshot))
        return value

    def live(self, produce: Callable[[], Any], spec: TensorSpec) -> Value:
        value = Value(spec)
        self.feeds[value] = produce
        return value

    def follow_constants(self) -> list[Any]:
        """Read arrays anew for each run, as eager mode would, unless the function itself changed them."""
        for value, array, snapshot in self.constants:
            if array.tobytes() == snapshot.tobytes():
                self.feeds[value] = array.view
        return [array for _, array, _ in self.constants]

    def _value(self, tensor: DistTensor, source: str) -> Value:
        value, spec = (tensor if type(tensor) is DistTensor else tensor.detach())._block, tensor._spec
        if value.spec.attr is spec.attr and value.spec.shape == spec.shape:
            return value
        # The same block under another spec: passes may only trust a value's own.
        self.nodes.append(local_node(_relabel, [value], [spec], source))
        return self.nodes[-1].output

    def hold(self, tensor: DistTensor) -> Held:
        if id(tensor) not in self.held:
            spec, slot = tensor._spec, tensor._slot
            value = Value(spec, is_parameter=slot is not None and slot.node is None)
            self.held[id(tensor)] = Held(tensor, _BLOCK.__get__(tensor), spec, slot, value)
            _BLOCK.__set__(tensor, value)
        return self.held[id(tensor)]

    def restore(self) -> None:
        for held in self.held.values():
            held.tensor._block, held.tensor._spec, held.tensor._slot = held.block, held.spec, held.slot
        for slot, found in self.gradients.items():
            slot.grad = found.gradient
        self.made_slots.clear()

    def survivors(self) -> list[tuple[DistTensor, Any]]:
        """The tensors that the function made and something still holds, each with its first block."""
        return [(tensor, first) for ref, first in self.made.values() if (tensor := ref()) is not None]

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Watch `DistTensor._block` and `Slot.grad` themselves.

        No op, layer or optimizer can then reach a tensor unnoticed, and eager mode pays nothing for it.
        """
        before = vars(DistTensor)["_block"], vars(Slot)["grad"]
        setattr(DistTensor, "_block", property(self._read_block, self._write_block))  # noqa: B010
        setattr(Slot, "grad", property(self._read_gradient, self._write_gradient))  # noqa: B010
        try:
            with switched(tracer=self):
                yield
        finally:
            setattr(DistTensor, "_block", before[0])  # noqa: B010
            setattr(Slot, "grad", before[1])  # noqa: B010

    def _is_made(self, tensor: DistTensor) -> bool:
        entry = self.made.get(id(tensor))
        return entry is not None and entry[0]() is tensor

    def _read_block(self, tensor: DistTensor) -> Any:
        if mode.tracer is self and not self._is_made(tensor):
            self.hold(tensor)
        return _BLOCK.__get__(tensor)

    def _write_block(self, tensor: DistTensor, block: Any) -> None:
        if mode.tracer is self:
            if _stored(_BLOCK, tensor) is not _UNSET:
                self._read_block(tensor)
            elif type(block) is Value:
                self.made[id(tensor)] = (weakref.ref(tensor), block)
        _BLOCK.__set__(tensor, block)

    def _read_gradient(self, slot: Slot) -> Any:
        gradient = _GRAD.__get__(slot)
        if mode.tracer is self and slot not in self.made_slots and slot not in self.gradients:
            tensors, structure = flatten(gradient)
            self.shares_gradient |= any(id(tensor) in self.held for tensor in tensors)
            self.gradients[slot] = HeldGradient(gradient, structure, tuple(map(self.hold, tensors)))
            # A sparse gradient rearranges itself when it is read, so the function gets a twin.
            gradient = unflatten(structure, iter(tensors))
            _GRAD.__set__(slot, gradient)
        return gradient

    def _write_gradient(self, slot: Slot, gradient: Any) -> None:
        if mode.tracer is self and slot not in self.made_slots and slot not in self.gradients:
            before = _stored(_GRAD, slot)
            if before is _UNSET:
                self.made_slots.add(slot)
            else:
                self.gradients[slot] = HeldGradient(before)
        _GRAD.__set__(slot, gradient)


def _stored(member: Any, owner: Any) -> Any:
    """An attribute that is unset belongs to an object that is just being made."""
    try:
        return member.__get__(owner)
    except AttributeError:
        return _UNSET
