"""Recording a function without running it. Afterwards all that it touched is as it was."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from shardwise.graph.passes import optimize
from shardwise.graph.passes.simplify import scatter_reductions, share_repeats
from shardwise.graph.program import Node, Program, Value
from shardwise.graph.recording.recorder import Cache, Recorder, Segment
from shardwise.graph.recording.segment import Build, Prefix
from shardwise.layout import TensorSpec
from shardwise.runtime.call import Call
from shardwise.runtime.interpreter import EAGER
from shardwise.runtime.mode import switched
from shardwise.runtime.storage import NO_DATA, Pending
from shardwise.runtime.tape import Slot
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import children, leaves


class Trace(Recorder):
    """Cuts fall where they would in a compiled call, so the programs are those that it would run."""

    has_values = False

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        super().__init__(Cache())
        self.arguments: list[DistTensor] = leaves(args, DistTensor, dataclasses.is_dataclass)
        self.held: dict[DistTensor, Value] = {}
        """The tensors from outside that the function uses, the arguments first."""
        self.changed: dict[DistTensor, TensorSpec] = {}
        """Those that it replaces, with their new specs."""
        self.gradients: set[DistTensor] = set()
        """Those that it finds as a `.grad`."""
        self.feeds: list[Value] = []
        """What it makes from plain arrays."""
        self.results: list[tuple[Any, Value | None]] = []
        """Each call of a module, with the tensor that it computed if it returned just one."""
        self.has_new_state = False
        self._returned: list[tuple[Any, int]] = []
        self._segments: list[tuple[Program, dict[Value, Value]]] = []
        """Each with the earlier values that its inputs are."""
        self._values: weakref.WeakKeyDictionary[Pending, Value] = weakref.WeakKeyDictionary()
        self._fills: weakref.WeakKeyDictionary[Pending, tuple[Call, list[Any]]] = weakref.WeakKeyDictionary()
        self._found: dict[DistTensor, Pending] = {}
        self._journal: dict[int, tuple[weakref.ref[Any], dict[str, Any]]] = {}
        self._has_data = False
        try:
            with switched(interpreter=self, journal=self._note):
                for tensor in self.arguments:
                    self.share(tensor)
                result = fn(*args)
                self.cut()
            self._outputs = list(self._values.values())
            del result
        finally:
            self.abandon()
            self._undo()
        self.program = self._joined(lambda program: program)

    def optimized(self) -> Program:
        return self._joined(optimize)

    def simplified(self) -> Program:
        """After only those passes that remove transfers."""
        return self._joined(lambda program: scatter_reductions(share_repeats(program)))

    def replaced(self) -> dict[Value, TensorSpec]:
        """The inputs that the caller does not keep, with the specs of what takes their places."""
        changed = {self.held[tensor]: spec for tensor, spec in self.changed.items()}
        return changed | {value: value.spec for value in self.feeds}

    def returned(self, module: Any, result: Any) -> None:
        pending = getattr(result, "_block", None)
        if type(pending) is Pending and pending.segment is self._segment:
            self._returned.append((module, pending.place))
        else:
            self.results.append((module, self._values.get(pending) if type(pending) is Pending else None))

    def _joined(self, rewrite: Callable[[Program], Program]) -> Program:
        nodes: list[Node] = []
        renamed: dict[Value, Value] = {}
        for program, links in self._segments:
            rewritten = rewrite(program).with_values(
                {new: renamed.get(old, old) for new, old in links.items()}
            )
            renamed.update(zip(program.outputs, rewritten.outputs, strict=True))
            nodes += rewritten.nodes
        outputs = [renamed[value] for value in self._outputs if value in renamed]
        return Program([*self.held.values(), *self.feeds], nodes, outputs)

    def _record(self, call: Call, operands: Sequence[Any], blocks: list[Any]) -> Any:
        result = super()._record(call, operands, blocks)
        if call.op.name == "full" and type(operands[0]) is not DistTensor:
            self._fills[result] = call, list(operands)
        return result

    def _run_now(self, call: Call, operands: Sequence[Any], blocks: list[Any], donate: Sequence[int]) -> Any:
        self.cut()
        self._note_modes(None, call)
        result = self._record(call, operands, blocks)
        self.cut()
        return result

    def _adopt(self, tensor: DistTensor) -> Pending:
        pending, segment = tensor._block, self._segment
        if type(pending) is Pending and pending.segment is segment:
            return pending
        if type(pending) is not Pending or pending not in self._values:
            self._has_data |= type(pending) is not Pending or pending.block is not NO_DATA
            self._note(tensor)
            pending = tensor._block = self._found[tensor] = Pending.of(NO_DATA)
            is_parameter = tensor._slot is not None and tensor._slot.entry is None
            self._values[pending] = self.held[tensor] = Value(tensor._spec, is_parameter)
        pending.segment, pending.place = segment, len(segment.memory)
        segment.memory.append(self._values[pending])
        if tensor._slot is not None and tensor._slot.entry is None:
            segment.parameters.append(pending.place)
        return pending

    def constant(self, spec: TensorSpec, make: Callable[[bool], Any]) -> Pending:
        self._count_copy(spec)
        pending = Pending.of(NO_DATA)
        self.feeds.append(Value(spec))
        self._values[pending] = self.feeds[-1]
        return pending

    def _execute(self, segment: Segment, build: Build, alive: list[Pending]) -> None:
        program = build.program([pending.place for pending in alive], bool(segment.group))
        self._segments.append((program, {new: segment.memory[build.inputs[new]] for new in program.inputs}))
        self.results += [(module, build.values.get(place)) for module, place in self._returned]
        self._returned.clear()
        for pending, value in zip(alive, program.outputs, strict=True):
            pending.block, self._values[pending] = NO_DATA, value

    def _start(self) -> None:
        # Every segment gets values and source lines of its own.
        self.cache.root = Prefix()
        super()._start()

    def _note(self, state: Any) -> None:
        """Keep what a tensor, slot, optimizer or generator holds before its first change."""
        if id(state) in self._journal and self._journal[id(state)][0]() is state:
            return
        saved = {name: value for name, value in children(state, lambda _: True) if name != "__weakref__"}
        pending = saved.get("_block")
        if type(pending) is Pending and (pending.segment is self._segment or pending in self._values):
            # The function made this tensor, and must stay free to drop its value.
            saved = {"fill": self._fills.get(pending)}
        self._journal[id(state)] = weakref.ref(state), saved

    def _undo(self) -> None:
        self.changed = {t: t._spec for t, pending in self._found.items() if t._block is not pending}
        self.gradients = {t._slot.grad for t in self.held if t._slot is not None}
        for link, saved in self._journal.values():
            state = link()
            if type(state) is Slot and saved["grad"] in self.held and state.grad is not saved["grad"]:
                self.changed[saved["grad"]] = saved["grad"]._spec
                self.gradients.add(saved["grad"])
            for name, value in saved.items() if state is not None and "fill" not in saved else ():
                object.__setattr__(state, name, value)
        self.gradients &= self.held.keys()
        self._fill_new_state()
        self._journal.clear()

    def _fill_new_state(self) -> None:
        """State that the function made on first use, with `zeros` and the like, gets its first value."""
        for link, saved in self._journal.values():
            if saved.get("fill") and (tensor := link()) is not None:
                tensor._block, tensor._spec = Pending.of(NO_DATA), saved["fill"][0].output
                self._fills[tensor._block] = saved["fill"]
        for pending, (call, operands) in self._fills.items():
            self.has_new_state = True
            if self._has_data:
                pending.block = EAGER.run(call, operands, operands, ())
