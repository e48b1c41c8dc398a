"""Calling an op on tensors: look its Call up, run it, wrap the result, record it for `backward`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import device_of, to_device
from shardwise.backend.dtypes import as_dtype, bfloat16
from shardwise.comm.strict import check_replicas
from shardwise.comm.timeline import recordings
from shardwise.comm.world import rank
from shardwise.errors import ArgumentError, LayoutError, UsageError, raise_as_own
from shardwise.layout import DistAttr, ProcessMesh, TensorSpec
from shardwise.rules.rule import SignatureFunction
from shardwise.runtime.call import OVERWRITTEN_FROM_BYTES, Call
from shardwise.runtime.mode import mode
from shardwise.runtime.op import Op
from shardwise.runtime.registry import HANDLERS
from shardwise.runtime.tape import Node, Slot
from shardwise.runtime.tensor import DistTensor

CACHED_CALLS = 4096

SCALAR_TYPES = frozenset(
    {
        bool,
        int,
        float,
        complex,
        type(None),
        bfloat16.type,
        *(np.dtype(code).type for code in "?bBhHiIlLqQefdgFDG"),
    }
)
"""Operands that reach a kernel as they are, so that Python's numbers promote weakly, as in NumPy."""

Binary = Callable[[DistTensor, DistTensor], DistTensor]

_calls: dict[tuple[Any, ...], Call] = {}


class Function(Op):
    """An op that can be called on tensors, plain arrays and scalars."""

    def __call__(self, *operands: Any, layout: DistAttr | None = None, **attrs: Any) -> Any:
        key: list[Any] = [self, layout]
        blocks = []
        tracked = False
        for operand in operands:
            if isinstance(operand, DistTensor):
                key.append(operand._spec)
                blocks.append(operand._block)
                if operand._slot is not None:
                    tracked = mode.records_grad
            elif type(operand) in SCALAR_TYPES:
                key.append(type(operand))
                blocks.append(operand)
            else:
                return self(*lift(operands, self.name), layout=layout, **attrs)
        if attrs:
            for name, value in attrs.items():
                key += name, value, type(value)
        try:
            call = _calls[tuple(key)]
        except (KeyError, TypeError):
            attrs = {name: _hashable(value) for name, value in attrs.items()}
            call = self.look_up(operands, layout, attrs)
        if call.direct is None or mode.tracer is not None or recordings:
            return self._run(call, operands, blocks, layout, attrs, tracked, ())
        try:
            result = DistTensor(call.direct(*blocks, **attrs), call.output)
        except (OverflowError, ValueError) as error:
            raise_as_own(error, self.name)
        if tracked:
            _record(call, operands, blocks, attrs, (result,))
        return result

    def consuming(
        self, spent: Sequence[int], *operands: Any, layout: DistAttr | None = None, **attrs: Any
    ) -> Any:
        """Call the op, for a caller that will discard or replace the tensors at the positions `spent`.

        Their memory is reused if nothing else can see it.
        """
        blocks, tracked = [], False
        for operand in operands:
            if isinstance(operand, DistTensor):
                blocks.append(operand._block)
                tracked = tracked or (mode.records_grad and operand._slot is not None)
            elif type(operand) in SCALAR_TYPES:
                blocks.append(operand)
            else:
                blocks.clear()
                return self.consuming(spent, *lift(operands, self.name), layout=layout, **attrs)
        call = self.look_up(operands, layout, attrs)
        if tracked and (self.saves is None or any(index in self.saves for index in spent)):
            spent = ()
        return self._run(call, operands, blocks, layout, attrs, tracked, spent)

    def updates(self, target: DistTensor, *others: Any) -> bool:
        """Try the shortcut for an elementwise `target = op(target, *others)` that is nothing but its kernel.

        It only takes calls that have run before, with the target's layout, and moved nothing.
        """
        spec = target._spec
        if mode.tracer is not None or recordings or (mode.records_grad and target._slot is not None):
            return False
        key, blocks = [self, spec.attr, spec], [target._block]
        for other in others:
            if type(other) in SCALAR_TYPES:
                key.append(type(other))
                blocks.append(other)
            elif type(other) is DistTensor and (other._slot is None or not mode.records_grad):
                key.append(other._spec)
                blocks.append(other._block)
            else:
                return False
        call = _calls.get(tuple(key))
        if call is None or call.direct is None or call.output is not spec or spec.attr.partial:
            return False
        try:
            if spec.nbytes >= OVERWRITTEN_FROM_BYTES and buffers.is_exclusive(blocks, 0, 1):
                call.direct(*blocks, out=blocks[0])
            else:
                target._block = call.direct(*blocks)
        except (OverflowError, ValueError) as error:
            raise_as_own(error, self.name)
        return True

    def prepared(self, first: TensorSpec, second: TensorSpec, **attrs: Any) -> Binary:
        """The op on two tensors of these very specs. A caller that keeps it spares each call the look-up."""
        call = self.make_call([first, second], None, attrs)
        shortcut: Callable[..., Any] | None = None

        def run(x: DistTensor, y: DistTensor) -> DistTensor:
            nonlocal shortcut
            tracked = mode.records_grad and (x._slot is not None or y._slot is not None)
            if shortcut is None or tracked or recordings or mode.tracer is not None or not mode.implicit_comm:
                result = self._run(call, (x, y), [x._block, y._block], None, attrs, tracked, ())
                shortcut = shortcut or call.shortcut(attrs)
                return result
            try:
                return DistTensor(shortcut(x._block, y._block), call.output)
            except (OverflowError, ValueError) as error:
                raise_as_own(error, self.name)

        return run

    def look_up(self, operands: Sequence[Any], layout: DistAttr | None, attrs: dict[str, Any]) -> Call:
        """The Call for these tensors and scalars, without running it."""
        kinds: list[Any] = [o._spec if isinstance(o, DistTensor) else type(o) for o in operands]
        for name, value in attrs.items():
            kinds += name, value, type(value)
        key = (self, layout, *kinds)
        call = _calls.get(key)
        if call is None:
            call = self.make_call([getattr(operand, "_spec", operand) for operand in operands], layout, attrs)
            if len(_calls) >= CACHED_CALLS:
                for old in list(_calls)[: CACHED_CALLS // 4]:
                    del _calls[old]
            _calls[key] = call
        return call

    def _run(
        self,
        call: Call,
        operands: tuple[Any, ...],
        blocks: list[Any],
        layout: DistAttr | None,
        attrs: dict[str, Any],
        tracked: bool,
        spent: Sequence[int],
    ) -> Any:
        if call.cost and not mode.implicit_comm and self.name != "reshard":
            moves = "; ".join(f"input {index}: {transfer}" for index, transfer in call.transfers)
            raise UsageError(
                f"{self.name} would communicate under no_implicit_comm() ({moves}); reshard the input first"
            )
        if call.reduce_first is not None:
            blocks.clear()
            index, reduced = call.reduce_first
            operands[index]._become(HANDLERS["reshard"](operands[index].detach(), reduced, cause=self.name))
            return self.consuming(spent, *operands, layout=layout, **attrs)
        if mode.tracer is not None:
            blocks, results = mode.tracer.run(call, operands, attrs)
        else:
            donated = spent and [
                i for i in spent if blocks[i] is not None and buffers.is_exclusive(blocks, i, 1)
            ]
            try:
                results = call.run(blocks, attrs, donated)
            except (OverflowError, ValueError) as error:
                raise_as_own(error, self.name)
        if len(results) == 1:
            outputs: tuple[Any, ...] = (DistTensor(results[0], call.output),)
        else:
            pairs = zip(results, call.outputs, strict=True)
            outputs = tuple([spec and DistTensor(block, spec) for block, spec in pairs])
        if tracked:
            _record(call, operands, blocks, attrs, outputs)
        return outputs if len(outputs) > 1 else outputs[0]


def define_op(name: str, signature: str | SignatureFunction, **options: Any) -> Callable[[Any], Function]:
    """Turn a kernel on local arrays into an op on DistTensors. `options` are those of `Op`."""
    if "effort" in options:
        options["cost"] = options.pop("effort")
    return lambda kernel: Function(name, signature, kernel, **options)


def _record(
    call: Call, operands: Sequence[Any], blocks: list[Any], attrs: dict[str, Any], outputs: tuple[Any, ...]
) -> None:
    if not call.differentiable:
        return
    op, saves = call.op, call.op.saves
    saved: list[Any] = []
    for index, operand in enumerate(operands):
        if not isinstance(operand, DistTensor):
            saved.append(operand)
        elif saves is not None and index not in saves:
            saved.append(call.inputs[index] if op.exchange else call.ready[index])
        elif operand._spec.gathered is not None or op.exchange:
            # A fully sharded parameter is gathered again in backward, not kept whole until then.
            # What an exchange fetched is not a tensor.
            saved.append(operand.detach())
        else:
            saved.append(DistTensor(blocks[index], call.ready[index]))  # type: ignore[arg-type]
    keeps_outputs = saves is None or "out" in saves
    kept = tuple([None if o is None else o.detach() for o in outputs]) if keeps_outputs else call.outputs

    def gradient(gradients: Sequence[Any]) -> Sequence[Any]:
        if op.gradient is None:
            raise UsageError(
                f"{op.name} has no gradient; detach its inputs, or compute it under sw.no_grad()"
            )
        if len(kept) == 1:
            return op.gradient(gradients[0], kept[0], *saved, **attrs)
        return op.gradient(tuple(gradients), kept, *saved, **attrs)

    node = Node(op.name, gradient, [getattr(operand, "_slot", None) for operand in operands], call.outputs)
    for index in call.differentiable:
        outputs[index]._slot = Slot(outputs[index]._spec, node, index)


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(map(_hashable, value)) if type(value) in (list, tuple) else value


def lift(operands: Sequence[Any], name: str = "this op") -> tuple[Any, ...]:
    """The operands, with plain arrays turned into replicated tensors. Scalars and None stay."""
    if set(map(type, operands)) - SCALAR_TYPES == {DistTensor}:
        return tuple(operands)
    model = next((operand for operand in operands if isinstance(operand, DistTensor)), None)
    if model is None:
        raise ArgumentError(f"{name} needs at least one DistTensor; make one with sw.shard_tensor")
    # `backward` reads its operands later, when the caller may have changed the array.
    keep = mode.records_grad and any(getattr(operand, "_slot", None) for operand in operands)
    return tuple(
        operand
        if isinstance(operand, DistTensor) or type(operand) in SCALAR_TYPES
        else _mixed_in(operand, model, keep)
        for operand in operands
    )


def all_tensors(operands: Sequence[Any], name: str, optional: int = 0) -> list[Any]:
    """Like `lift`, but scalars become tensors too. The last `optional` operands may be None."""
    operands = lift(operands, name)
    model = next(operand for operand in operands if isinstance(operand, DistTensor))
    required = len(operands) - optional
    return [None if o is None and i >= required else as_tensor(o, model) for i, o in enumerate(operands)]


def _mixed_in(array: Any, model: DistTensor, copy: bool) -> DistTensor:
    tensor = replicated(array, model.mesh, model.device, copy)
    if mode.tracer is None and tensor._block is not None:
        check_replicas(tensor._block, tensor.dist_attr, "a plain array used with a DistTensor")
    return tensor


def as_tensor(value: Any, like: DistTensor) -> DistTensor:
    """A tensor as it is; an array or scalar as a replicated tensor beside `like`."""
    return value if isinstance(value, DistTensor) else replicated(value, like.mesh, like.device)


def replicated(value: Any, mesh: ProcessMesh, device: str = "cpu", copy: bool = True) -> DistTensor:
    array = value if device_of(value) != "cpu" else np.asarray(value)
    if device_of(array) not in ("cpu", device):
        raise LayoutError(f"an array on {device_of(array)} meets a tensor on {device}; use x.to(device)")
    spec = TensorSpec(array.shape, DistAttr.replicated(mesh, array.ndim), as_dtype(array.dtype), device)
    if mode.tracer is not None:
        return DistTensor(mode.tracer.constant(array, spec), spec)
    if rank() not in mesh:
        return DistTensor(None, spec)
    if copy or array.dtype != spec.dtype:
        array = buffers.copy(array, spec.dtype)
    return DistTensor(to_device(array, device), spec)


def live(
    produce: Callable[[], Any], shape: tuple[int, ...], dtype: Any, mesh: ProcessMesh, device: str
) -> DistTensor:
    """A small replicated tensor of numbers, such as a learning rate, that a compiled step must not freeze.

    `produce` is called once for each run, on every rank.
    """
    if mode.tracer is None:
        return replicated(np.array(produce(), dtype), mesh, device, copy=False)
    spec = TensorSpec(shape, DistAttr.replicated(mesh, len(shape)), dtype, device)
    return DistTensor(mode.tracer.live(produce, spec), spec)


def check_writable(target: DistTensor) -> None:
    if mode.records_grad and target._slot is not None and target._slot.node is None:
        raise UsageError("a leaf that needs a gradient can only be changed inside `with sw.no_grad():`")
