"""Changing where a tensor is: its layout, its mesh or its device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, module_for, to_device
from shardwise.comm.execute import Route
from shardwise.comm.plan import Transfer, plan_transfer
from shardwise.comm.world import init_mesh, rank
from shardwise.errors import DTypeError, UsageError
from shardwise.layout import DistAttr, PlacementsLike, ProcessMesh, Shape, TensorSpec, as_attr
from shardwise.rules import Signature
from shardwise.runtime.call import OVERWRITTEN_FROM_BYTES, Call
from shardwise.runtime.cost import Free
from shardwise.runtime.dispatch import Function
from shardwise.runtime.op import like_first
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor, require_values


def _unchanged(x: Shape, **_: Any) -> Signature:
    return Signature.elementwise([x], linear=((0,),), only_moves=True)


def _compact(block: Array, *, cause: str) -> Array:
    """A view of a much larger block would keep all of that alive."""
    base = block.base
    return buffers.copy(block) if getattr(base, "nbytes", 0) > block.nbytes + 4096 else block


class _Reshard(Function):
    """The op that is nothing but a transfer. `cause` names it in the log."""

    def make_call(self, operands: Sequence[Any], layout: DistAttr | None, attrs: dict[str, Any]) -> Call:
        assert layout is not None
        (given,) = operands
        transfer = Transfer(given.with_attr(given.attr), layout)
        transfers = () if layout is given.attr else ((0, transfer),)
        result = given.with_attr(layout)
        return Call(self, attrs["cause"], (given,), (result,), transfers, (result,))


# The gradient is the same value; `backward` brings it to the input's layout.
reshard_op = _Reshard(
    "reshard", _unchanged, _compact, gradient=lambda g, *_, **__: (g,), saves=(), cost=Free()
)


@implements("reshard")
def _reshard(
    x: DistTensor, placements: PlacementsLike, mesh: ProcessMesh | None = None, cause: str = "reshard"
) -> DistTensor:
    mesh = mesh or (placements if type(placements) is DistAttr else x._spec.attr).mesh
    layout = as_attr(placements, mesh, len(x._spec.shape))
    return reshard_op(x, layout=layout, cause=cause)


def reshard(x: DistTensor, placements: PlacementsLike, mesh: ProcessMesh | None = None) -> DistTensor:
    """The same value in another layout, or on another mesh. Differentiable."""
    if not isinstance(x, DistTensor):
        raise DTypeError(
            f"reshard takes a DistTensor, not {type(x).__name__}; use sw.shard_tensor for arrays"
        )
    return _reshard(x, placements, mesh)


def moved(x: DistTensor, layout: DistAttr, cause: str) -> DistTensor:
    """`x` in `layout`, logged as part of the op `cause`; `x` itself if it is there."""
    return x if x._spec.attr is layout else reshard_op(x, layout=layout, cause=cause)


def reduced(x: DistTensor, cause: str) -> DistTensor:
    """`x` with no reduction owed."""
    return moved(x, x._spec.attr.reduced(), cause)


@implements("whole")
def _whole_on_host(x: DistTensor, everywhere: bool) -> np.ndarray:
    """It may be the tensor's own memory."""
    require_values("reading a tensor (numpy(), item(), float(), `if`)")
    block = _route_to_whole(x._spec, everywhere).run(x._block, "numpy")
    return block if x._spec.device == "cpu" else to_device(block, "cpu")  # type: ignore[return-value]


@implements("numpy")
def _whole_value(x: DistTensor, everywhere: bool) -> np.ndarray:
    blocks = [_whole_on_host(x, bool(everywhere))]
    if x._spec.device != "cpu":
        return blocks[0]
    if blocks[0].nbytes < OVERWRITTEN_FROM_BYTES or not buffers.is_exclusive(blocks, 0):
        return blocks[0].copy()
    return blocks[0]


@lru_cache(maxsize=1024)
def _route_to_whole(spec: TensorSpec, everywhere: bool) -> Route:
    mesh = init_mesh() if everywhere and spec.mesh.size() != init_mesh().size() else spec.mesh
    if rank() not in mesh:
        raise UsageError(
            f"rank {rank()} is outside {mesh} and holds none of this tensor; "
            "call x.numpy(everywhere=True) on all ranks"
        )
    whole = DistAttr.replicated(mesh, spec.ndim)
    return Route(
        () if whole is spec.attr else plan_transfer(Transfer(spec.with_attr(spec.attr), whole), rank())
    )


class _ToDevice(Function):
    def make_call(self, operands: Sequence[Any], layout: DistAttr | None, attrs: dict[str, Any]) -> Call:
        (given,) = operands
        result = TensorSpec(given.shape, given.attr, given.dtype, attrs["device"], given.gathered)
        return Call(self, self.name, (given,), (given,), (), (result,))


_to = _ToDevice(
    "to",
    _unchanged,
    to_device,
    gradient=lambda g, _, x, device: (g.to(x.device),),
    saves=(),
    dtype=like_first,
)


@implements("to")
def to(x: DistTensor, device: str) -> DistTensor:
    module_for(device)
    return x.copy() if device == x.device else _to(x, device=device)
