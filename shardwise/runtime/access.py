"""All that layers, optimizers and files need of a tensor's insides."""

from __future__ import annotations

from shardwise.backend.dtypes import working_dtype
from shardwise.layout import DistAttr, TensorSpec
from shardwise.runtime.mode import before_change
from shardwise.runtime.storage import block_of
from shardwise.runtime.tape import TapeEntry
from shardwise.runtime.tensor import DistTensor

__all__ = ["alias", "assign", "block_of", "history_of", "relayout", "spec_of", "stored", "widen_gradient"]


def spec_of(tensor: DistTensor) -> TensorSpec:
    return tensor._spec


def history_of(tensor: DistTensor) -> TapeEntry | None:
    """The recorded op that computed it; None for a leaf, and for a tensor that needs no gradient."""
    return None if tensor._slot is None else tensor._slot.entry


def assign(tensor: DistTensor, value: DistTensor) -> None:
    """Give a tensor another's value and layout, and its history if one was recorded."""
    tensor._become(value)


def alias(tensor: DistTensor) -> DistTensor:
    """The tensor as it is now, with its history, whatever is later assigned to it or reduced in it."""
    twin = tensor.detach()
    twin._slot = tensor._slot
    return twin


def stored(tensor: DistTensor) -> DistTensor:
    """The value as it lies, which ops do not gather even if the tensor is fully sharded."""
    twin = tensor.detach()
    twin._spec = tensor._spec.with_attr(tensor.dist_attr)
    return twin


def relayout(tensor: DistTensor, value: DistTensor, gathered: DistAttr | None) -> None:
    """Give a tensor another layout, dtype or device, so that ties and optimizers still refer to it."""
    tensor._become(value)
    tensor._spec = TensorSpec(value.shape, value.dist_attr, value.dtype, value.device, gathered)
    if (slot := tensor._slot) is not None and slot.entry is None:
        before_change(slot)
        slot.spec = tensor._spec
        tensor.grad = None if slot.grad is None else slot.grad.to(value.device)


def widen_gradient(param: DistTensor) -> None:
    """Have a 16-bit parameter accumulate its gradient in float32."""
    if param._slot is not None:
        param._slot.grad_dtype = working_dtype(param.dtype)
