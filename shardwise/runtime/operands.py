"""Plain arrays and numbers among an op's operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import device_of, to_device
from shardwise.backend.dtypes import as_dtype, bfloat16
from shardwise.comm.execute import has_c_strides
from shardwise.comm.settings import settings
from shardwise.comm.strict import check_replicas
from shardwise.errors import ArgumentError, DTypeError, LayoutError
from shardwise.layout import DistAttr, ProcessMesh, TensorSpec
from shardwise.runtime.mode import mode
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.wrappers import Wrapper, unwrapped

SCALAR_TYPES = frozenset(
    {bool, int, float, complex, type(None), bfloat16.type}
    | {np.dtype(code).type for code in "?bBhHiIlLqQefdgFDG"}
)
"""Operands that reach a kernel as they are, so that Python's numbers promote weakly, as in NumPy."""

NO_MASKS = "a DistTensor has no mask; pass array.filled(value)"
_LARGE_BYTES = 1024**2


def lift(operands: Sequence[Any], name: str = "this op") -> tuple[Any, ...]:
    """The operands, with plain arrays turned into replicated tensors. Scalars and None stay."""
    if set(map(type, operands)) - SCALAR_TYPES == {DistTensor}:
        return tuple(operands)
    if any(isinstance(operand, Wrapper) for operand in operands):
        operands = unwrapped(tuple(operands))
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
    check_declared_replicas(array, tensor.dist_attr, "a plain array used with a DistTensor")
    return tensor


def check_declared_replicas(block: Any, layout: DistAttr, what: str) -> None:
    if settings.strict and mode.interpreter.has_values:
        mode.interpreter.cut()
        check_replicas(block, layout, what)


def as_tensor(value: Any, like: DistTensor) -> DistTensor:
    """A tensor as it is; an array or scalar as a replicated tensor beside `like`."""
    value = value._read(like.mesh) if isinstance(value, Wrapper) else value
    return value if isinstance(value, DistTensor) else replicated(value, like.mesh, like.device)


def replicated(value: Any, mesh: ProcessMesh, device: str = "cpu", copy: bool = True) -> DistTensor:
    array = value if device_of(value) != "cpu" else np.asarray(value)
    if array is not value and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise DTypeError(NO_MASKS)
    if device_of(array) not in ("cpu", device):
        raise LayoutError(f"an array on {device_of(array)} meets a tensor on {device}; use x.to(device)")
    spec = TensorSpec(array.shape, DistAttr.replicated(mesh, array.ndim), as_dtype(array.dtype), device)

    def make(must_copy: bool) -> Any:
        is_taken = not (copy or must_copy) and array.dtype == spec.dtype
        if is_taken and not has_c_strides(array) and mesh.size() > 1:
            # Another rank may have it in another order. A large broadcast array is too costly to copy.
            is_taken = 0 in array.strides and array.nbytes > _LARGE_BYTES
        return to_device(array if is_taken else buffers.copy(array, spec.dtype), device)

    return DistTensor(mode.interpreter.constant(spec, make), spec)
