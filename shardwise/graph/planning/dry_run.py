"""Tracing a function without running it, under layouts that its tensors do not have yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from shardwise.errors import ArgumentError, DTypeError
from shardwise.graph.program import Value
from shardwise.graph.trace import Trace
from shardwise.graph.trees import mapped
from shardwise.layout import TensorSpec
from shardwise.runtime.call import Call
from shardwise.runtime.mode import switched
from shardwise.runtime.tensor import DistTensor

Specs = Mapping[DistTensor, TensorSpec]


class DryRun:
    """A function with its arguments. `tensors` are those and all others that it uses, such as parameters."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        if not callable(fn):
            raise DTypeError(f"the first argument is the function to plan, not a {type(fn).__name__}")
        self.fn = fn
        self.args = tuple(mapped(lambda spec: DistTensor(Value(spec), spec), arg, TensorSpec) for arg in args)
        self.first = self.trace({})
        if self.first.left:
            # State that is made on first use exists from now on.
            self.first = self.trace({})
        if not self.first.program.inputs and not self.first.program.nodes:
            raise ArgumentError("the function uses no DistTensor; pass it tensors or sw.TensorSpecs")
        gradients = {part for found in self.first.gradients.values() for part in found.parts}
        held = [held for held in self.first.held if held not in gradients]
        self.tensors = [each.tensor for each in held]
        self.names = {each.tensor: self.first.program.names[each.value] for each in held}

    def trace(self, specs: Specs) -> Trace:
        """As if the tensors in `specs` had those specs and no gradients."""
        with _pretending(specs):
            trace = Trace(self.fn, self.args, {}, finds_variables=not specs)
            trace.abandon()
        return trace


@contextmanager
def _pretending(specs: Specs) -> Iterator[None]:
    tensors = [(tensor, tensor._spec) for tensor in specs]
    leaves = {t._slot: specs[t] for t in specs if t._slot is not None and t._slot.node is None}
    slots = [(slot, slot.spec, slot.grad) for slot in leaves]
    try:
        for tensor, spec in specs.items():
            tensor._spec = spec
        for slot, spec in leaves.items():
            slot.spec, slot.grad = spec, None
        yield
    finally:
        for tensor, spec in tensors:
            tensor._spec = spec
        for slot, spec, gradient in slots:
            slot.spec, slot.grad = spec, gradient


class _ShapesOnly:
    def run(
        self, call: Call, operands: tuple[Any, ...], attrs: dict[str, Any]
    ) -> tuple[list[Any], list[Any]]:
        return [spec and Value(spec) for spec in call.ready], [spec and Value(spec) for spec in call.outputs]

    def constant(self, array: Any, spec: TensorSpec) -> Value:
        return Value(spec)

    def live(self, produce: Callable[[], Any], spec: TensorSpec) -> Value:
        return Value(spec)


def shapes_only() -> AbstractContextManager[None]:
    """Tensors and models made inside have shapes and layouts but no data, and need no MPI."""
    return switched(tracer=_ShapesOnly())
