"""Tracing a function: its program, and how that ties in with the tensors around it."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.graph.arrays import PlainArguments, StandIn
from shardwise.graph.program import Program, Value
from shardwise.graph.recording.recorder import Held, Recorder
from shardwise.graph.resume import SavedTape
from shardwise.graph.surroundings import Surroundings
from shardwise.graph.trees import flatten, mapped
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

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        finds_variables: bool = True,
    ) -> None:
        roots = {"fn": fn} | {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
        roots = {name: root for name, root in roots.items() if finds_variables and not flatten(root)[0]}
        self.surroundings = Surroundings(roots)
        self.plain = PlainArguments()
        self._recorder = recorder = Recorder(self.plain)
        self.arguments: list[DistTensor] = list({id(t): t for t in flatten((args, kwargs))[0]}.values())
        try:
            with recorder.recording():
                for tensor in self.arguments:
                    recorder.hold(tensor)
                trees, made, _new_leaves = self._take_apart(self._call(fn, args, kwargs))
        except BaseException:
            recorder.restore()
            self.abandon()
            raise
        self.held: list[Held] = list(recorder.held.values())
        self.gradients, self.feeds = recorder.gradients, recorder.feeds
        self.changed = [(i, h.tensor._spec, h.tensor._slot) for i, h in enumerate(self.held) if h.has_changed]
        outputs = [self.held[index].tensor._block for index, _, _ in self.changed]
        recorder.restore()

        self.left = self._left_behind()
        """New tensors that something other than the result holds."""
        known = {id(t): index for index, t in enumerate([*(held.tensor for held in self.held), *self.left])}
        fresh = {key: entry for key, entry in made.items() if key not in known}
        known |= {key: index for index, key in enumerate(fresh, len(known))}
        self.fresh = [(spec, slot) for _, spec, slot in fresh.values()]
        built = {
            owner: Tree(shape, tuple(map(known.__getitem__, keys))) for owner, (keys, shape) in trees.items()
        }
        self.result = built.pop(None)
        self.written = built

        outputs += [tensor._block for tensor in self.left] + [value for value, _, _ in fresh.values()]
        inputs = [held.value for held in self.held] + list(self.feeds)
        self.program = Program(inputs, recorder.nodes, outputs + self.tape.values)
        self.surroundings.narrow([held.tensor for held in self.held] + recorder.follow_constants())
        self._name_inputs()

    def abandon(self) -> None:
        """For a trace that will never run. State that the function made on first use gets its first value."""
        has_data = {type(held.block) is not Value for held in self._recorder.held.values()}
        if has_data != {True}:
            return
        filled = {
            node.output: node for node in self._recorder.nodes if node.name == "full" and not node.inputs
        }
        for tensor, first in self._recorder.survivors():
            if (node := filled.get(first)) is not None:
                tensor._block, tensor._spec = node.call.run(list(node.operands), node.attrs)[0], first.spec

    def _call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
        """The result, under None, and each gradient that the function wrote, under its slot."""

        def with_stand_ins(argument: Any) -> Any:
            return mapped(self.plain.stand_in, argument, np.ndarray)

        result = fn(*map(with_stand_ins, args), **{name: with_stand_ins(v) for name, v in kwargs.items()})
        found = self._recorder.gradients.items()
        written = {
            slot: slot.grad for slot, old in found if not old.was_read or slot.grad is not old.gradient
        }
        return {None: mapped(np.asarray, result, StandIn), **written}

    def _take_apart(self, trees: dict[Any, Any]) -> tuple[dict[Any, Any], dict[int, Any], list[DistTensor]]:
        """Describe the trees without holding their tensors, so that those which others hold stand out."""
        recorder = self._recorder
        flat = {owner: flatten(tree) for owner, tree in trees.items()}
        blocks = [(tensor, tensor._block) for leaves, _ in flat.values() for tensor in leaves]
        new = [(tensor, block, tensor._slot) for tensor, block in blocks if id(tensor) not in recorder.held]
        roots = [slot for _, _, slot in new if slot is not None and slot.node is not None]
        self.tape = SavedTape(roots, recorder.made_slots, {id(t) for t, _ in recorder.survivors()})
        made = {id(t): (block, t._spec, slot if slot in self.tape.slots else None) for t, block, slot in new}
        # A new leaf and its gradient cannot be made again from blocks alone, so it counts as left behind.
        leaves = [tensor for tensor, _, slot in new if slot is not None and slot.node is None]
        return {owner: (list(map(id, found)), shape) for owner, (found, shape) in flat.items()}, made, leaves

    def _left_behind(self) -> list[DistTensor]:
        def find() -> list[DistTensor]:
            saved = {id(tensor) for entries in self.tape.saved for tensor, _ in entries}
            left = [tensor for tensor, _ in self._recorder.survivors()]
            return left if len(left) > len(saved) else []

        if find():
            gc.collect()
        return find()

    def obstacle(self) -> str | None:
        """Why the program is right for this one call only, if it is."""
        if self.left:
            return (
                "it leaves a new tensor behind in an outside variable or object; return the tensor, "
                "or update an existing one in place (x[...] = value)"
            )
        if self.plain.were_taken:
            return "it computes with a plain array argument in NumPy; pass a DistTensor, or do that outside"
        if self._recorder.shares_gradient:
            return "it reaches one tensor both as a .grad and by another name"
        if any(slot is not self.held[index].slot for index, _, slot in self.changed):
            return "it changes an outside tensor in place while recording gradients; use sw.no_grad()"
        if self.written and any(held.slot is not None and held.slot.node is not None for held in self.held):
            return "its backward() runs through ops outside it; move those inside"
        variable = self.surroundings.changed()
        return variable and f"it changes {variable}"

    def _name_inputs(self) -> None:
        names = self.program.names
        for index, held in enumerate(self.held):
            found = self.surroundings.names.get(id(held.tensor), "state")
            names[held.value] = f"argument {index}" if index < len(self.arguments) else found
        owners = {held.slot: names[held.value] for held in self.held}
        for slot, gradient in self.gradients.items():
            names.update((part.value, f"{owners.get(slot, 'state')}.grad") for part in gradient.parts)
        names.update(dict.fromkeys(self.feeds, "array"))
