"""Operators on large tensors, which spare an expression its temporaries. No value or transfer changes.

As in NumPy, the `+` in `x * y + z` writes over the product. And a sum computes a deferred term, such as
`a * x` for a number a, in the pass that adds it.
"""

from __future__ import annotations

from functools import lru_cache, partial
from types import FrameType
from typing import Any

import numpy as np
from numpy import add, divide, multiply, subtract

from shardwise.backend.buffers import is_exclusive
from shardwise.comm.timeline import recordings
from shardwise.errors import UsageError
from shardwise.kernels.reference.scaled import add_scaled
from shardwise.layout import DistAttr, TensorSpec
from shardwise.ops.elementwise.in_place import update, write
from shardwise.ops.elementwise.ufuncs import elementwise, ufunc_op
from shardwise.runtime.deferred import Deferred, Form, is_deferrable, is_unrecorded
from shardwise.runtime.dispatch import Function
from shardwise.runtime.expressions import next_operator
from shardwise.runtime.mode import mode
from shardwise.runtime.op import like_first
from shardwise.runtime.registry import HANDLERS, implements
from shardwise.runtime.tensor import DistTensor

# These round alike whether or not they write over an operand, so replicas agree.
_OVERWRITING = frozenset({add, subtract, multiply, divide})
_SUMS = frozenset({add, subtract})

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
    if ufunc is multiply and (reader := next_operator(frame)):
        factor, x = (right, left) if type(left) is DistTensor and left._spec.shape else (left, right)
        form = type(x) is DistTensor and is_unrecorded(x) and _scaling(x._spec)
        if form and (type(factor) is float or (factor := _as_float(factor, x._spec)) is not None):
            return Deferred((form, x._block, factor), x._spec, reader)

    # Code written in C, such as an array of objects, may pass on its only reference and yet keep it.
    # So a temporary must also have been made for this very operator.
    operands, here, spent = (left, right), (frame.f_code, frame.f_lasti), []
    for index, operand in enumerate(operands):
        if isinstance(operand, DistTensor) and operand._reader is not None:
            if unnamed[index] and operand._reader == here:
                spent.append(index)
            operand._reader = None
    swapped = ufunc is add and type(right) is not Deferred
    y, other = operands[swapped], operands[not swapped]
    if type(other) is Deferred and isinstance(y, DistTensor) and _joins(ufunc, y, other):
        result = _sum(ufunc, y, other, [1 - index for index in spent] if swapped else spent)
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
    if type(other) is not Deferred or not _joins(ufunc, target, other):
        return update(ufunc, (target, other), target)
    blocks = [target._block]
    if blocks[0] is not None and not recordings and is_exclusive(blocks, 0, other_owners=1):
        # The term moves nothing and has the target's spec, so there is no call to work out.
        form, x, factor = other.term
        form.accumulate(blocks[0], x, factor if ufunc is add else -factor)
        return target
    del blocks
    return write(target, _sum(ufunc, target, other, [0], target.dist_attr), ufunc.__name__)


def _joins(ufunc: np.ufunc, y: DistTensor, term: Deferred) -> bool:
    """Whether `ufunc(y, term)` does nothing but add the term to y, or subtract it."""
    return (
        ufunc in _SUMS and y._spec is term._spec and y is not term and term._slot is None and is_unrecorded(y)
    )


def _sum(
    ufunc: np.ufunc, y: DistTensor, term: Deferred, spent: list[int], layout: DistAttr | None = None
) -> DistTensor:
    form, x, factor = term.operands(spent=1 in spent)
    return form.adder.consuming(spent, y, x, factor if ufunc is add else -factor, layout=layout, **form.attrs)


@lru_cache(maxsize=256)
def _scaling(spec: TensorSpec) -> Form | None:
    return Form(partial(ufunc_op(multiply).consuming, (0,)), _add_scaled) if is_deferrable(spec) else None


def _as_float(factor: Any, spec: TensorSpec) -> float | None:
    """None unless `factor` is a number that leaves a product with this spec as it is."""
    if type(factor) is DistTensor:
        whole = TensorSpec((), DistAttr.replicated(spec.mesh, 0), spec.dtype)
        if factor._spec is not whole or not is_unrecorded(factor):
            return None
        return 0.0 if factor._block is None else float(factor._block)
    is_exact = type(factor) is spec.dtype.type or (type(factor) is int and abs(factor) <= 2**53)
    return float(factor) if is_exact else None
