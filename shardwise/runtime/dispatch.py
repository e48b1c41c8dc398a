"""The one way to run an op: find its Call, hand that to the interpreter, and record it for `backward`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.comm.attempts import merged
from shardwise.comm.execute import has_c_strides
from shardwise.comm.plan import Transfer
from shardwise.errors import UsageError
from shardwise.layout import DistAttr, Shape
from shardwise.rules import Signature
from shardwise.rules.rule import SignatureFunction
from shardwise.runtime.cache import frozen
from shardwise.runtime.call import FLOAT_ERRORS, Call
from shardwise.runtime.cost import Free
from shardwise.runtime.mode import mode
from shardwise.runtime.op import Op
from shardwise.runtime.operands import SCALAR_TYPES, lift
from shardwise.runtime.origins import note_failure, run_with_origin
from shardwise.runtime.tape import Slot, TapeEntry
from shardwise.runtime.tensor import DistTensor

CACHED_CALLS = 4096

_calls: dict[tuple[Any, ...], Call] = {}
_NO_ATTRS: dict[str, Any] = {}
_errstate, _new = FLOAT_ERRORS.get, object.__new__


def bind(
    op: Op,
    operands: Sequence[Any],
    attrs: dict[str, Any] = _NO_ATTRS,
    layout: DistAttr | None = None,
    donate: Sequence[int] = (),
    runs: bool = True,
) -> Any:
    """The op's result, or unless it `runs` its Call. `layout` fixes that of the first output.

    The caller will discard or replace the tensors at the positions `donate`, so their memory is reused if
    nothing else can see it.
    """
    key: list[Any] = [op, layout]
    blocks = []
    tracked, origin = False, None
    for operand in operands:
        if type(operand) is DistTensor:
            key.append(operand._spec)
            blocks.append(operand._block)
            if operand._slot is not None:
                tracked = mode.records_grad
            if operand._origin is not None:
                origin = operand._origin if origin is None else merged(origin, operand._origin)
        elif type(operand) in SCALAR_TYPES:
            key.append(type(operand))
            blocks.append(operand)
        else:
            blocks.clear()
            return bind(op, lift(operands, op.name), attrs, layout, donate, runs)
    if attrs:
        for name, value in attrs.items():
            key += name, value, type(value) if op.is_built_in and type(value) is not float else _exact(value)
    try:
        call = _calls.get(cache_key := tuple(key))
    except TypeError:
        attrs = {name: _hashable(value) for name, value in attrs.items()}
        hash(tuple(attrs.values()))
        blocks.clear()
        return bind(op, operands, attrs, layout, donate, runs)
    if call is None:
        call = op.make_call([getattr(operand, "_spec", operand) for operand in operands], layout, attrs)
        call.kinds = tuple(map(type, operands))
        if call.in_parts is not None:
            call.in_parts.kinds = call.kinds
        if len(_calls) >= CACHED_CALLS:
            for old in list(_calls)[: CACHED_CALLS // 4]:
                _calls.pop(old, None)
        _calls[cache_key] = call
    if not runs:
        return call

    if call.is_routed and not mode.implicit_comm:
        raise UsageError(
            f"{call.label} would send rows between ranks under no_implicit_comm(); reshard its inputs first"
        )
    if call.transfers:
        # With a gradient, the result is likely an operand of the model's next op, which needs it gathered.
        if call.in_parts is not None and not tracked:
            call = call.in_parts
        if call.cost and op is not reshard_op and not mode.implicit_comm:
            moves = "; ".join(f"input {index}: {transfer}" for index, transfer in call.transfers)
            raise UsageError(
                f"{op.name} would communicate under no_implicit_comm() ({moves}); reshard the input first"
            )
        if call.reduce_first is not None:
            blocks.clear()
            partial, reduced = operands[call.reduce_first[0]], call.reduce_first[1]
            partial._become(bind(reshard_op, (partial.detach(),), {"cause": op.name}, reduced))
            return bind(op, operands, attrs, layout, donate)
    if tracked and donate and (op.saves is None or any(index in op.saves for index in donate)):
        donate = ()
    try:
        if call.may_raise or (origin is not None and call.cost) or _errstate(None) is not None:
            result, origin = run_with_origin(call, operands, blocks, donate, origin)
        else:
            result = mode.interpreter.run(call, operands, blocks, donate)
    except Exception as error:
        note_failure(call, error)
        raise
    if call.has_one_output:
        # As DistTensor.__init__, whose call would add a twentieth to a small op.
        block, result = result, _new(DistTensor)
        result._block, result._spec, result._origin = block, call.output, origin
        result._slot = result._parked = result._view = None
    else:
        pairs = zip(result, call.outputs, strict=True)
        result = tuple([spec and DistTensor(block, spec, origin) for block, spec in pairs])
    if tracked and call.differentiable:
        _record(call, operands, blocks, (result,) if call.has_one_output else result)
    return result


def _exact(option: Any) -> Any:
    try:
        return frozen(option)
    except TypeError:
        return type(option)


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(map(_hashable, value)) if type(value) in (list, tuple) else value


def _record(call: Call, operands: Sequence[Any], blocks: list[Any], outputs: tuple[Any, ...]) -> None:
    op, saves = call.op, call.op.saves
    saved: list[Any] = []
    for index, operand in enumerate(operands):
        if type(operand) is not DistTensor:
            saved.append(operand)
        elif saves is not None and index not in saves:
            saved.append(call.inputs[index] if op.exchange else call.ready[index])
        elif operand._spec.gathered is not None or op.exchange:
            # A fully sharded parameter is gathered again in backward, not kept whole until then.
            # What an exchange fetched is not a tensor.
            saved.append(operand.detach())
        else:
            saved.append(DistTensor(blocks[index], call.ready[index]))  # type: ignore[arg-type]
    kept: tuple[Any, ...] = call.outputs
    if saves is None or "out" in saves:
        kept = tuple([None if o is None else DistTensor(o._block, o._spec) for o in outputs])

    def gradient(gradients: Sequence[Any]) -> Sequence[Any]:
        if op.gradient is None:
            raise UsageError(
                f"{op.name} has no gradient; detach its inputs, or compute it under sw.no_grad()"
            )
        if len(kept) == 1:
            return op.gradient(gradients[0], kept[0], *saved, **call.attrs)
        return op.gradient(tuple(gradients), kept, *saved, **call.attrs)

    entry = TapeEntry(op.name, gradient, [getattr(o, "_slot", None) for o in operands], call.outputs)
    for index in call.differentiable:
        outputs[index]._slot = Slot(outputs[index]._spec, entry, index)


class Function(Op):
    """An op that can be called on tensors, plain arrays and scalars."""

    def __call__(
        self, *operands: Any, layout: DistAttr | None = None, donate: Sequence[int] = (), **attrs: Any
    ) -> Any:
        return bind(self, operands, attrs, layout, donate)

    def look_up(self, operands: Sequence[Any], layout: DistAttr | None, attrs: dict[str, Any]) -> Call:
        return bind(self, operands, attrs, layout, runs=False)


def declare(name: str, signature: str | SignatureFunction, **options: Any) -> Callable[[Any], Function]:
    """The decorator for the kernel of a built-in op. `options` are those of `Op`."""
    return lambda kernel: Function(name, signature, kernel, **options)


class _UsersFunction(Function):
    is_built_in = False


def define_op(name: str, signature: str | SignatureFunction, **options: Any) -> Callable[[Any], Function]:
    """Turn a kernel on local arrays into an op on DistTensors. `options` are those of `Op`."""
    if "effort" in options:
        options["cost"] = options.pop("effort")
    return lambda kernel: _UsersFunction(name, signature, kernel, **{"raises": True, **options})


def unchanged(x: Shape, **_: Any) -> Signature:
    return Signature.elementwise([x], linear=((0,),), only_moves=True)


def _compact(block: Array, *, cause: str) -> Array:
    """A view of a much larger block would keep all of that alive.

    Replicas may lie in different blocks, so only the strides may decide which strides the result has.
    """
    if block.base is None:
        return block
    lengths, strides = block.shape, block.strides
    order = sorted(range(block.ndim), key=lambda axis: (-strides[axis], lengths[axis] == 1))
    dense = block.transpose(order)
    if not has_c_strides(dense):
        is_broadcast = any(length > 1 and not stride for length, stride in zip(lengths, strides, strict=True))
        return block if is_broadcast else buffers.copy(block)
    if getattr(block.base, "nbytes", 0) <= block.nbytes + 4096:
        return block
    return buffers.copy(dense).transpose([order.index(axis) for axis in range(block.ndim)])


class _Reshard(Function):
    """The op that is nothing but a transfer. `cause` names it in the log."""

    def make_call(self, operands: Sequence[Any], layout: DistAttr | None, attrs: dict[str, Any]) -> Call:
        assert layout is not None
        (given,) = operands
        transfers = () if layout is given.attr else ((0, Transfer(given.with_attr(given.attr), layout)),)
        result = given.with_attr(layout)
        return Call(self, attrs, (given,), (result,), transfers, (result,))


# The gradient is the same value; `backward` brings it to the input's layout.
reshard_op = _Reshard(
    "reshard", unchanged, _compact, gradient=lambda g, *_, **__: (g,), saves=(), cost=Free()
)
