"""Operators on large tensors, which spare an expression its temporaries. No value or transfer changes.

As in NumPy, the `+` in `x * y + z` writes over the product. And a sum computes a deferred term, such as
`a * x` for a number a, in the pass that adds it.
"""

from __future__ import annotations

from types import FrameType
from typing import Any

import numpy as np

from shardwise.comm import buffers
from shardwise.comm.timeline import recordings
from shardwise.errors import UsageError
from shardwise.layout import DistAttr, TensorSpec
from shardwise.runtime.deferred import Deferred, defer, is_deferrable, is_unrecorded
from shardwise.runtime.dispatch import Function
from shardwise.runtime.expressions import next_operator
from shardwise.runtime.kernels.scaled import add_scaled
from shardwise.runtime.mode import mode
from shardwise.runtime.op import like_first
from shardwise.runtime.ops.elementwise import elementwise, ufunc_op
from shardwise.runtime.ops.writing import update, write
from shardwise.runtime.registry import HANDLERS, implements
from shardwise.runtime.tensor import STORED_BLOCK, DistTensor

# These round alike whether or not they write over an operand, so replicas agree.
_OVERWRITING = frozenset({np.add, np.subtract, np.multiply, np.divide})
_SUMS = frozenset({np.add, np.subtract})

_add_scaled = Function(
    "add_scaled",
    elementwise(),
    add_scaled,
    gradient=lambda g, _, y, x, factor: (g, lambda: g * factor, None),
    saves=(),
    dtype=like_first,
    takes_out=True,
)


class _Spent(DistTensor):
    """A temporary that an operator has used up. Only an array of objects can still refer to it."""

    __slots__ = ()

    @property
    def _block(self) -> Any:
        raise UsageError(
            "this tensor was an unnamed result in an expression, and an operator has reused its memory; "
            "give each array of tensors in that expression a name, in a statement of its own"
        )


@implements("operator")
def operate(ufunc: np.ufunc, left: Any, right: Any, unnamed: tuple[bool, bool], frame: FrameType) -> Any:
    """`unnamed` tells which operands have no reference but the one that the operator was given."""
    if ufunc not in _OVERWRITING or mode.tracer is not None:
        return marked(HANDLERS[ufunc](left, right), frame)
    if ufunc is np.multiply and (reader := next_operator(frame)):
        product = _scaled(right, left) if getattr(left, "ndim", 0) else _scaled(left, right)
        if product is not None:
            product._reader = reader
            return product

    # Code written in C, such as an array of objects, may pass on its only reference and yet keep it.
    # So a temporary must also have been made for this very operator.
    operands, here, spent = (left, right), (frame.f_code, frame.f_lasti), []
    for index, operand in enumerate(operands):
        if isinstance(operand, DistTensor) and operand._reader is not None:
            if unnamed[index] and operand._reader == here:
                spent.append(index)
            operand._reader = None
    swapped = ufunc is np.add and type(right) is not Deferred
    if term := _term(operands[swapped], operands[not swapped], ufunc):
        adder, x, factor, attrs = term
        donated = [1 - index for index in spent] if swapped else spent
        result = adder.consuming(donated, operands[swapped], x, factor, **attrs)
    else:
        result = ufunc_op(ufunc).consuming(spent, left, right) if spent else HANDLERS[ufunc](left, right)
    for index in spent:
        operands[index]._block = None
        operands[index].__class__ = _Spent
    return marked(result, frame)


@implements("mark")
def marked(result: Any, frame: FrameType) -> Any:
    if isinstance(result, DistTensor):
        result._reader = next_operator(frame)
        if result._reader is None and type(result) is Deferred:
            result.compute()
    return result


@implements("in place")
def operate_in_place(ufunc: np.ufunc, target: DistTensor, other: Any) -> DistTensor:
    if type(other) is not Deferred or not (term := _term(target, other, ufunc)):
        return update(ufunc, (target, other), target)
    adder, x, factor, attrs = term
    blocks = [target._block]
    if blocks[0] is not None and not recordings and buffers.is_exclusive(blocks, 0, other_owners=1):
        # The term moves nothing and has the target's spec, so there is no call to work out.
        adder.kernel(blocks[0], x._block, factor, out=blocks[0], **attrs)
        return target
    del blocks
    result = adder.consuming((0,), target, x, factor, layout=target.dist_attr, **attrs)
    return write(target, result, ufunc.__name__)


def _scaled(factor: Any, x: Any) -> DistTensor | None:
    if type(x) is not DistTensor or not is_deferrable(spec := x._spec) or not is_unrecorded(x):
        return None
    number = spec.dtype.type
    if type(factor) is DistTensor:
        whole = TensorSpec((), DistAttr.replicated(spec.mesh, 0), spec.dtype)
        if factor._spec is not whole or not is_unrecorded(factor):
            return None
        factor = 0 if factor._block is None else factor._block[()]
    elif type(factor) not in (float, number) and (type(factor) is not int or abs(factor) > 2**53):
        return None
    return defer(_multiplied, _add_scaled, x, number(factor), {})


def _multiplied(x: DistTensor, factor: Any) -> DistTensor:
    return ufunc_op(np.multiply).consuming((0,), x, factor)


def _term(y: Any, term: Any, ufunc: np.ufunc) -> tuple[Function, DistTensor, Any, dict[str, Any]] | None:
    """The op and its other arguments that add to y, if that is all that `ufunc(y, term)` does."""
    if type(term) is not Deferred or ufunc not in _SUMS or not isinstance(y, DistTensor) or y is term:
        return None
    if y._spec is not term._spec or term._slot is not None or not is_unrecorded(y):
        return None
    _, adder, x, factor, attrs = STORED_BLOCK.__get__(term)
    return adder, x, factor if ufunc is np.add else -factor, attrs
