"""Tracing a function without running it, under layouts that its tensors do not have yet."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from shardwise.errors import ArgumentError, DTypeError
from shardwise.graph.planning.trace import Trace
from shardwise.layout import Placement, TensorSpec
from shardwise.runtime.call import Call
from shardwise.runtime.interpreter import Interpreter
from shardwise.runtime.mode import switched
from shardwise.runtime.storage import NO_DATA, Pending
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import mapped


class Planned(dict[str, Placement]):
    """The placements that a plan gives a module's result. Unlike a user's, a later plan replaces them."""


@dataclasses.dataclass(frozen=True)
class Layouts:
    specs: Mapping[DistTensor, TensorSpec]
    outputs: Mapping[Any, Planned | None] = dataclasses.field(default_factory=dict)
    """By module, as "NAME:output" in the table of `nn.parallelize`."""

    def key(self) -> tuple[Any, ...]:
        outputs = [(id(module), *(placed or {}).items()) for module, placed in self.outputs.items()]
        return *self.specs.values(), *outputs


class DryRun:
    """A function with its arguments. `tensors` are those and all others that it uses, such as parameters."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        if not callable(fn):
            raise DTypeError(f"the first argument is the function to plan, not a {type(fn).__name__}")
        self.fn = fn
        self.args = tuple(mapped(_without_data, arg, TensorSpec, dataclasses.is_dataclass) for arg in args)
        self.first = self.trace(Layouts({}))
        if self.first.has_new_state:
            self.first = self.trace(Layouts({}))
        if not self.first.program.inputs and not self.first.program.nodes:
            raise ArgumentError("the function uses no DistTensor; pass it tensors or sw.TensorSpecs")
        self.tensors = [tensor for tensor in self.first.held if tensor not in self.first.gradients]

    def trace(self, layouts: Layouts) -> Trace:
        """As if tensors and modules had those layouts, and the tensors no gradients."""
        with _pretending(layouts):
            return Trace(self.fn, self.args)


def _without_data(spec: TensorSpec) -> DistTensor:
    return DistTensor(Pending.of(NO_DATA), spec)


@contextmanager
def _pretending(layouts: Layouts) -> Iterator[None]:
    specs = layouts.specs
    modules = [(module, module._output_placements) for module in layouts.outputs]
    tensors = [(tensor, tensor._spec) for tensor in specs]
    leaves = {t._slot: specs[t] for t in specs if t._slot is not None and t._slot.entry is None}
    slots = [(slot, slot.spec, slot.grad) for slot in leaves]
    try:
        for tensor, spec in specs.items():
            tensor._spec = spec
        for slot, spec in leaves.items():
            slot.spec, slot.grad = spec, None
        for module, placements in layouts.outputs.items():
            module._output_placements = placements
        yield
    finally:
        for module, placements in modules:
            module._output_placements = placements
        for tensor, spec in tensors:
            tensor._spec = spec
        for slot, spec, gradient in slots:
            slot.spec, slot.grad = spec, gradient


class _ShapesOnly(Interpreter):
    has_values = False

    def run(self, call: Call, operands: Sequence[Any], blocks: list[Any], donate: Sequence[int]) -> Any:
        return Pending.of(NO_DATA) if call.has_one_output else [Pending.of(NO_DATA) for _ in call.outputs]

    def constant(self, spec: TensorSpec, make: Callable[[bool], Any]) -> Pending:
        return Pending.of(NO_DATA)


def shapes_only() -> AbstractContextManager[None]:
    """Tensors and models made inside have shapes and layouts but no data, and need no MPI."""
    return switched(interpreter=_ShapesOnly())
