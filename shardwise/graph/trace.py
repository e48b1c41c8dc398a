"""Tracing a function: its program, and how that ties in with the tensors around it."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.graph.arrays import PlainArguments, StandIn
from shardwise.graph.program import Program, Value
from shardwise.graph.recorder import Held, Recorder
from shardwise.graph.resume import SavedTape
from shardwise.graph.surroundings import Surroundings
from shardwise.graph.trees import flatten, mapped
from shardwise.layout import TensorSpec
from shardwise.runtime.call import Call
from shardwise.runtime.mode import switched
from shardwise.runtime.tape import Slot
from shardwise.runtime.tensor import DistTensor


@dataclass(frozen=True)
class Tree:
    """A result or a gradient. Its leaves count through the held, the left and the fresh tensors."""

    structure: Any
    leaves: tuple[int, ...]


class Trace:
    """Calls the function once with no data. Afterwards every outside tensor is as it was.

    The program's inputs are the values of `held`, then of `feeds`. Its outputs are the new blocks of
    `changed`, then those of `left` and `fresh`, then what the tape has saved.
    """

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.plain = PlainArguments()
        recorder = Recorder(self.plain)
        self.arguments: list[DistTensor] = list({id(t): t for t in flatten((args, kwargs))[0]}.values())
        for tensor in self.arguments:
            recorder.hold(tensor)
        try:
            with recorder.recording():
                results = [
                    fn(
                        *[self._with_stand_ins(value) for value in args],
                        **{name: self._with_stand_ins(value) for name, value in kwargs.items()},
                    )
                ]
            self._conclude(recorder, results)
        except BaseException:
            recorder.restore()
            _reset_new_state(recorder)
            raise
        self._recorder = recorder
        roots = {"fn": fn} | {f"args[{i}]": value for i, value in enumerate(args)} | kwargs
        roots = {name: root for name, root in roots.items() if not flatten(root)[0]}
        used = [held.tensor for held in self.held] + [array for _, array, _ in recorder.constants]
        self.surroundings = Surroundings(roots, used)
        self._name_inputs()

    def abandon(self) -> None:
        """For a trace that will never run."""
        _reset_new_state(self._recorder)

    def _with_stand_ins(self, argument: Any) -> Any:
        return mapped(self.plain.stand_in, argument, np.ndarray)

    def _conclude(self, recorder: Recorder, results: list[Any]) -> None:
        self.held: list[Held] = list(recorder.held.values())
        self.gradients = recorder.gradients
        self.feeds = recorder.feeds
        self.changed = [
            (index, held.tensor._spec, held.tensor._slot)
            for index, held in enumerate(self.held)
            if held.tensor._block is not held.value
            or held.tensor._spec is not held.spec
            or held.tensor._slot is not held.slot
        ]
        outputs = [self.held[index].tensor._block for index, _, _ in self.changed]
        written = [slot for slot, found in self.gradients.items() if slot.grad is not found.gradient]
        written += [slot for slot, found in self.gradients.items() if not found.was_read and slot not in written]
        trees, made, leaves = self._take_apart(
            recorder, [mapped(np.asarray, results.pop(), StandIn), *(slot.grad for slot in written)]
        )
        recorder.follow_constants()
        recorder.restore()
        recorder.made_slots.clear()

        self.left = self._left_behind(recorder)
        del leaves
        known = {id(t): index for index, t in enumerate([*(held.tensor for held in self.held), *self.left])}
        fresh = {key: entry for key, entry in made.items() if key not in known}
        known |= {key: index for index, key in enumerate(fresh, len(known))}
        self.fresh = [(spec, slot) for _, spec, slot in fresh.values()]
        self.result, *gradients = (Tree(shape, tuple(known[key] for key in keys)) for keys, shape in trees)
        self.written = dict(zip(written, gradients, strict=True))
        outputs += [tensor._block for tensor in self.left] + [value for value, _, _ in fresh.values()]
        inputs = [held.value for held in self.held] + list(self.feeds)
        self.program = Program(inputs, recorder.nodes, outputs + self.tape.values)
        self.obstacle = self._obstacle(recorder)
        """Why the program is right for this one call only, if it is."""

    def _take_apart(
        self, recorder: Recorder, trees: list[Any]
    ) -> tuple[list[tuple[list[int], Any]], dict[int, tuple[Value, TensorSpec, Slot | None]], list[Any]]:
        """Describe the trees without holding their tensors, so that those which others hold stand out."""
        flat = [flatten(tree) for tree in trees]
        tensors = [tensor for leaves, _ in flat for tensor in leaves]
        outside = [tensor for tensor in tensors if id(tensor) not in recorder.made]
        self.held += [recorder.hold(tensor) for tensor in outside if id(tensor) not in recorder.held]
        new = [tensor for tensor in tensors if id(tensor) not in recorder.held]
        roots = [tensor._slot for tensor in new if tensor._slot is not None and tensor._slot.node is not None]
        self.tape = SavedTape(roots, recorder.made_slots, {id(t) for t, _ in recorder.survivors()})
        made = {id(t): (t._block, t._spec, t._slot if t._slot in self.tape.slots else None) for t in new}
        # A new leaf and its gradient cannot be made again from blocks alone.
        leaves = [tensor for tensor in new if tensor._slot is not None and tensor._slot.node is None]
        return [(list(map(id, tensors)), structure) for tensors, structure in flat], made, leaves

    def _left_behind(self, recorder: Recorder) -> list[DistTensor]:
        def find() -> list[DistTensor]:
            saved = {id(tensor) for entries in self.tape.saved for tensor, _ in entries}
            left = [tensor for tensor, _ in recorder.survivors()]
            return left if len(left) > len(saved) else []

        if find():
            gc.collect()
        return find()

    def _obstacle(self, recorder: Recorder) -> str | None:
        if self.left:
            return (
                "it leaves a new tensor behind in an outside variable or object; return the tensor, "
                "or update an existing one in place (x[...] = value)"
            )
        if self.plain.lent:
            return "it computes with a plain array argument in NumPy; pass a DistTensor, or do that outside"
        if recorder.shares_gradient:
            return "it reaches one tensor both as a .grad and by another name"
        if any(slot is not self.held[index].slot for index, _, slot in self.changed):
            return "it changes an outside tensor in place while recording gradients; use sw.no_grad()"
        if self.written and any(held.slot is not None and held.slot.node is not None for held in self.held):
            return "its backward() runs through ops outside it; move those inside"
        return None

    def _name_inputs(self) -> None:
        names = self.program.names
        for index, held in enumerate(self.held):
            found = self.surroundings.names.get(id(held.tensor), "state")
            names[held.value] = f"argument {index}" if index < len(self.arguments) else found
        owners = {held.slot: names[held.value] for held in self.held}
        for slot, gradient in self.gradients.items():
            names.update((part.value, f"{owners.get(slot, 'state')}.grad") for part in gradient.parts)
        names.update(dict.fromkeys(self.feeds, "array"))


def _reset_new_state(recorder: Recorder) -> None:
    """State that a function creates on first use, as an optimizer does, gets the value it started with."""
    if any(type(held.block) is Value for held in recorder.held.values()):
        return
    constants = {node.output: node for node in recorder.nodes if node.name == "full" and not node.inputs}
    for tensor, first in recorder.survivors():
        if (node := constants.get(first)) is not None:
            tensor._block, tensor._spec = node.call.run(list(node.operands), node.attrs)[0], first.spec


class _ShapesOnly:
    def run(self, call: Call, operands: tuple[Any, ...], attrs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        return list(_values(call.ready)), list(_values(call.outputs))

    def constant(self, array: Any, spec: TensorSpec) -> Value:
        return Value(spec)

    def live(self, produce: Callable[[], Any], spec: TensorSpec) -> Value:
        return Value(spec)

    def will_change(self, tensor: DistTensor) -> None:
        pass


def _values(specs: Sequence[TensorSpec | None]) -> Iterator[Value | None]:
    return (spec and Value(spec) for spec in specs)


def shapes_only() -> AbstractContextManager[None]:
    """Tensors and models made inside have shapes and layouts but no data, and need no MPI."""
    return switched(tracer=_ShapesOnly())
