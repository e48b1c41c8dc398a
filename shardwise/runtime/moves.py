"""Changing where a tensor is: its layout, its mesh or its device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import module_for, to_device
from shardwise.comm.world import init_mesh, rank
from shardwise.errors import DTypeError, ShapeError, UsageError
from shardwise.layout import DistAttr, PlacementsLike, ProcessMesh, TensorSpec, as_attr
from shardwise.runtime.call import OVERWRITTEN_FROM_BYTES, Call
from shardwise.runtime.dispatch import Function, bind, reshard_op, unchanged
from shardwise.runtime.mode import mode, require_values
from shardwise.runtime.op import like_first
from shardwise.runtime.storage import block_of
from shardwise.runtime.tensor import DistTensor


def reshard(x: DistTensor, placements: PlacementsLike, mesh: ProcessMesh | None = None) -> DistTensor:
    """The same value in another layout, or on another mesh. Differentiable."""
    if not isinstance(x, DistTensor):
        raise DTypeError(
            f"reshard takes a DistTensor, not {type(x).__name__}; use sw.shard_tensor for arrays"
        )
    mesh = mesh or (placements if type(placements) is DistAttr else x._spec.attr).mesh
    return bind(reshard_op, (x,), {"cause": "reshard"}, as_attr(placements, mesh, len(x._spec.shape)))


def moved(x: DistTensor, layout: DistAttr, cause: str) -> DistTensor:
    """`x` in `layout`, logged as part of the op `cause`; `x` itself if it is there."""
    return x if x._spec.attr is layout else bind(reshard_op, (x,), {"cause": cause}, layout)


def reduced(x: DistTensor, cause: str) -> DistTensor:
    """`x` with no reduction owed."""
    return moved(x, x._spec.attr.reduced(), cause)


def _whole_on_host(x: DistTensor, everywhere: bool) -> np.ndarray:
    """It may be the tensor's own memory."""
    if not mode.interpreter.has_values:
        require_values("reading a tensor (numpy(), item(), float(), `if`)")
    layout = _whole_layout(x._spec, everywhere)
    block = block_of(moved(x if x._slot is None else x.detach(), layout, "numpy"))
    return block if x._spec.device == "cpu" else to_device(block, "cpu")


def whole_value(x: DistTensor, *, everywhere: bool = False) -> np.ndarray:
    """The whole value, on every rank of the mesh or, with `everywhere`, of the world. Collective."""
    blocks = [_whole_on_host(x, bool(everywhere))]
    if x._spec.device != "cpu":
        return blocks[0]
    if blocks[0].nbytes < OVERWRITTEN_FROM_BYTES or not buffers.is_exclusive(blocks, 0):
        return blocks[0].copy()
    return blocks[0]


def item(x: DistTensor) -> Any:
    if x._spec.size != 1:
        raise ShapeError(f"only a tensor of one element is a Python scalar, but the shape is {x.shape}")
    return _whole_on_host(x, False).item()


@lru_cache(maxsize=1024)
def _whole_layout(spec: TensorSpec, everywhere: bool) -> DistAttr:
    others_ask = everywhere and not spec.mesh.is_own and spec.mesh.size() != init_mesh().size()
    mesh = init_mesh() if others_ask else spec.mesh
    if rank() not in mesh:
        raise UsageError(
            f"rank {rank()} is outside {mesh} and holds none of this tensor; "
            "call x.numpy(everywhere=True) on all ranks"
        )
    return DistAttr.replicated(mesh, spec.ndim)


class _ToDevice(Function):
    def make_call(self, operands: Sequence[Any], layout: DistAttr | None, attrs: dict[str, Any]) -> Call:
        (given,) = operands
        result = TensorSpec(given.shape, given.attr, given.dtype, attrs["device"], given.gathered)
        return Call(self, attrs, (given,), (given,), (), (result,))


_to = _ToDevice(
    "to",
    unchanged,
    to_device,
    gradient=lambda g, _, x, device: (g.to(x.device),),
    saves=(),
    dtype=like_first,
)


def to(x: DistTensor, device: str) -> DistTensor:
    module_for(device)
    return x.copy() if device == x.device else _to(x, device=device)
