"""All that layers, optimizers and files need of a tensor's insides."""

from __future__ import annotations

from typing import Any

from shardwise.backend.dtypes import working_dtype
from shardwise.layout import DistAttr, TensorSpec
from shardwise.runtime.mode import before_change
from shardwise.runtime.storage import block_of as block_of
from shardwise.runtime.tape import Slot, TapeEntry
from shardwise.runtime.tensor import DistTensor


def spec_of(tensor: DistTensor) -> TensorSpec:
    return tensor._spec


def history_of(tensor: DistTensor) -> TapeEntry | None:
    """The recorded op that computed it; None for a leaf, and for a tensor that needs no gradient."""
    return None if tensor._slot is None else tensor._slot.entry


def assign(tensor: DistTensor, value: DistTensor) -> None:
    """Give a tensor another's value and layout, and its history if one was recorded."""
    tensor._become(value)


def overwrite(param: DistTensor, value: DistTensor) -> None:
    """`assign`, where the value is another and not only laid out anew."""
    param._become(value)
    param._count_write()


def writes_of(param: DistTensor) -> int:
    """How often a parameter's value has changed."""
    slot = param._leaf_slot()
    return 0 if slot is None else slot.writes


def leaf_slot_of(tensor: DistTensor) -> Slot | None:
    """None unless it is a leaf that needs a gradient, or did until it was frozen."""
    return tensor._leaf_slot()


def contents_of(tensor: DistTensor) -> tuple[Any, ...]:
    """For `restore`: its value, layout and history as they are now."""
    return tensor._block, tensor._spec, tensor._slot, tensor._origin


def restore(tensor: DistTensor, contents: tuple[Any, ...]) -> None:
    tensor._block, tensor._spec, tensor._slot, tensor._origin = contents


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
    if (slot := tensor._leaf_slot()) is not None:
        before_change(slot)
        slot.spec = tensor._spec
        if slot.grad is not None:
            # A frozen tensor takes no gradient itself.
            trained = DistTensor(None, slot.spec)
            trained._slot = slot
            trained.grad = slot.grad.to(value.device)


def widen_gradient(param: DistTensor) -> None:
    """Have a 16-bit parameter accumulate its gradient in float32."""
    if (slot := param._leaf_slot()) is not None:
        slot.grad_dtype = working_dtype(param.dtype)
