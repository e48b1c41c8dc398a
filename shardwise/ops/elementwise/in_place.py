"""Writing a result into an existing tensor, which keeps its shape, layout and dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.comm.plan import reshard_cost
from shardwise.errors import ShapeError, UsageError
from shardwise.layout import DistAttr
from shardwise.ops.creation import full
from shardwise.ops.elementwise.ufuncs import astype, require_cast, ufunc_op
from shardwise.rules.rule import common_mesh
from shardwise.runtime.dispatch import bind
from shardwise.runtime.mode import mode
from shardwise.runtime.moves import moved
from shardwise.runtime.operands import SCALAR_TYPES, as_tensor, lift
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor


def check_writable(target: DistTensor) -> None:
    if target._slot is not None and target._slot.entry is None and mode.records_grad:
        raise UsageError("a leaf that needs a gradient can only be changed inside `with sw.no_grad():`")


def refuse_selection(target: DistTensor, name: str) -> None:
    if target._view is not None and target._view.is_selection:
        raise UsageError(
            f"{name} would write to the result of indexing, which is a tensor of its own, so the original "
            "would not change; assign with x[index] = value, or write to a .copy()"
        )


def write(
    target: DistTensor,
    result: DistTensor,
    cause: str,
    casting: Any = "unsafe",
    layout: DistAttr | None = None,
) -> DistTensor:
    """`target[...] = result`. `layout` is the target's, if an op may have reduced the target since."""
    check_writable(target)
    layout = layout or target._spec.attr
    if result._spec is not target._spec or result._spec.attr is not layout:
        result = _fitted(result, target, layout, cause, casting)
    target._become(result)
    target._note_write(cause)
    if target._slot is not None and mode.records_grad:
        target._slot = result._slot
    return target


def _fitted(result: DistTensor, target: DistTensor, layout: DistAttr, cause: str, casting: Any) -> DistTensor:
    common_mesh(cause, [result._spec, target._spec])
    require_cast(result.dtype, target.dtype, casting, cause)
    result = astype(result, target.dtype)
    if result.shape != target.shape:
        lengths = zip(result.shape[::-1], target.shape[::-1], strict=False)
        if result.ndim > target.ndim or any(mine not in (1, theirs) for mine, theirs in lengths):
            raise ShapeError(f"{cause}: a result of shape {result.shape} does not fit into {target.shape}")
        result = full(target.shape, result, target.mesh, layout)
    if not mode.implicit_comm and reshard_cost(result._spec, layout):
        raise UsageError(
            f"{cause} would communicate under no_implicit_comm() to bring its result from "
            f"{result.dist_attr} to the target's {layout}; reshard an operand first"
        )
    result = moved(result, layout, cause)
    return result if result.device == target.device else result.to(target.device)


def update(ufunc: np.ufunc, inputs: tuple[Any, ...], target: DistTensor) -> DistTensor:
    """`ufunc(*inputs, out=target)`, computed in the target's shards and, if it is an input, its memory."""
    op, layout = ufunc_op(ufunc), target._spec.attr
    check_writable(target)
    donate: tuple[int, ...] = ()
    ndim = -1
    for index, operand in enumerate(inputs):
        if isinstance(operand, DistTensor):
            if operand is target:
                donate = (index,)
            elif operand._spec.attr.mesh is not layout.mesh:
                common_mesh(op.name, [operand._spec, target._spec])
            ndim = max(ndim, len(operand._spec.shape))
        elif type(operand) not in SCALAR_TYPES:
            return update(ufunc, lift((target, *inputs))[1:], target)
    if not donate:
        refuse_selection(target, f"{op.name} with out=")
    if ndim < 0:
        return write(target, as_tensor(ufunc(*inputs), target), op.name, "same_kind")
    pinned = layout.reduced() if ndim == layout.ndim else None
    if pinned and donate and layout.reduction == "sum" and ufunc in (np.add, np.subtract):
        # The other operand becomes one more term, which costs no traffic.
        dtype = target.dtype
        if np.result_type(*inputs) == dtype:
            pinned = layout
            inputs = tuple(
                astype(value, dtype)
                if isinstance(value, DistTensor)
                else as_tensor(dtype.type(value), target)
                for value in inputs
            )
    return write(target, bind(op, inputs, {}, pinned, donate), op.name, "same_kind", layout)


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    if not isinstance(dst, DistTensor):
        return NotImplemented
    refuse_selection(dst, "copyto")
    if type(src) in (int, float, complex):
        src = np.asarray(src, np.result_type(dst.dtype, src))
    layout, source = dst.dist_attr, as_tensor(src, dst)
    require_cast(source.dtype, dst.dtype, casting, "copyto")
    source = astype(source, dst.dtype)
    if (extra := source.ndim - dst.ndim) > 0 and set(source.shape[:extra]) == {1}:
        source = source.reshape(source.shape[extra:])
    write(dst, source.copy() if where is True else np.where(where, source, dst), "copyto", layout=layout)  # type: ignore[arg-type]
    return None


@implements(np.copy)
def _copy(a: DistTensor, order: str = "K", subok: bool = False) -> DistTensor:
    return a.copy()
