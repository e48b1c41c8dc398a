"""Operators on large tensors, which spare an expression its temporaries. No value or transfer changes.

As in NumPy, the `+` in `x * y + z` writes over the product. And `y + a * x`, for a number a, is one pass.
"""

from __future__ import annotations

from types import FrameType
from typing import Any

import numpy as np

from shardwise.comm import buffers
from shardwise.errors import UsageError
from shardwise.layout import TensorSpec
from shardwise.runtime.dispatch import Function
from shardwise.runtime.expressions import LARGE_BYTES, next_operator
from shardwise.runtime.kernels.scaled import add_scaled
from shardwise.runtime.mode import mode
from shardwise.runtime.op import like_first
from shardwise.runtime.ops.elementwise import elementwise, ufunc_op
from shardwise.runtime.ops.writing import update, write
from shardwise.runtime.registry import HANDLERS, implements
from shardwise.runtime.tensor import STORED_BLOCK, DistTensor

# These round alike whether or not they write over an operand, so replicas agree.
_OVERWRITING = frozenset({np.add, np.subtract, np.multiply, np.divide})
_SIGNS = {np.add: 1, np.subtract: -1}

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


class _Scaled(DistTensor):
    """A tensor times a number, on its way to the next operator. It stores the two until it is read."""

    __slots__ = ()

    @property
    def _block(self) -> Any:
        x, factor = STORED_BLOCK.__get__(self)
        call = ufunc_op(np.multiply).look_up((x, factor), None, {})
        blocks = [x._block, factor]
        donated = [0] if blocks[0] is not None and buffers.is_exclusive(blocks, 0, 1) else []
        self._block = block = call.run(blocks, {}, donated)[0]
        return block

    @_block.setter
    def _block(self, block: Any) -> None:
        self.__class__ = DistTensor  # type: ignore[assignment]
        self._block = block


@implements("operator")
def operate(ufunc: np.ufunc, left: Any, right: Any, unnamed: tuple[bool, bool], frame: FrameType) -> Any:
    """`unnamed` tells which operands have no reference but the one that the operator was given."""
    if ufunc not in _OVERWRITING or mode.tracer is not None:
        return marked(HANDLERS[ufunc](left, right), frame)
    if ufunc is np.multiply and (reader := next_operator(frame)):
        for pair in ((left, right), (right, left)):
            if (product := _scaled(*pair)) is not None:
                product._reader = reader
                return product

    # Code written in C, such as an array of objects, may pass on its only reference and yet keep it.
    # So a temporary must also have been made for this very operator.
    here = frame.f_code, frame.f_lasti
    is_spent = [
        alone and isinstance(operand, DistTensor) and operand._reader == here
        for alone, operand in zip(unnamed, (left, right), strict=True)
    ]
    if term := _term(left, right, ufunc):
        result = _add_scaled.consuming([i for i in (0, 1) if is_spent[i]], left, *term)
    elif ufunc is np.add and (term := _term(right, left, ufunc)):
        result = _add_scaled.consuming([i for i in (0, 1) if is_spent[1 - i]], right, *term)
    elif True in is_spent:
        result = ufunc_op(ufunc).consuming([i for i in (0, 1) if is_spent[i]], left, right)
    else:
        result = HANDLERS[ufunc](left, right)
    for spent, operand in zip(is_spent, (left, right), strict=True):
        if spent:
            operand._block = None
            operand.__class__ = _Spent
        elif isinstance(operand, DistTensor):
            operand._reader = None
    return marked(result, frame)


@implements("mark")
def marked(result: Any, frame: FrameType) -> Any:
    if type(result) is DistTensor:
        result._reader = next_operator(frame)
    return result


@implements("in place")
def operate_in_place(ufunc: np.ufunc, target: DistTensor, other: Any) -> DistTensor:
    if type(other) is not _Scaled or not (term := _term(target, other, ufunc)):
        return update(ufunc, (target, other), target)
    if _add_scaled.updates(target, *term):
        return target
    return write(target, _add_scaled.consuming((0,), target, *term, layout=target.dist_attr), ufunc.__name__)


def is_scalable(spec: TensorSpec) -> bool:
    """Whether `add_scaled` serves tensors of this kind."""
    return spec.nbytes >= LARGE_BYTES and spec.dtype.char in "fd" and _is_settled(spec)


def _is_settled(spec: TensorSpec) -> bool:
    return not spec.attr.partial and spec.gathered is None and spec.device == "cpu"


def _is_plain(x: Any) -> bool:
    """Whether it is a tensor that an elementwise op neither moves nor records."""
    return isinstance(x, DistTensor) and (x._slot is None or not mode.records_grad) and _is_settled(x._spec)


def _scaled(factor: Any, x: Any) -> DistTensor | None:
    if type(x) is not DistTensor or not is_scalable(x._spec) or not _is_plain(x):
        return None
    number = x._spec.dtype.type
    if type(factor) not in (float, int, number):
        if not _is_plain(factor) or factor.shape or factor.dtype != x.dtype or factor.mesh != x.mesh:
            return None
        factor = 0 if factor._block is None else factor._block[()]
    elif type(factor) is int and abs(factor) > 2**53:
        return None
    product = DistTensor((x.detach(), number(factor)), x._spec)
    product.__class__ = _Scaled
    return product


def _term(y: Any, product: Any, ufunc: np.ufunc) -> tuple[DistTensor, Any] | None:
    """The tensor and the number, if `ufunc(y, product)` is y plus their product."""
    if type(product) is not _Scaled or ufunc not in _SIGNS or not (_is_plain(y) and _is_plain(product)):
        return None
    if y._spec is not product._spec or y is product or mode.tracer is not None:
        return None
    x, factor = STORED_BLOCK.__get__(product)
    return x, factor * _SIGNS[ufunc]
