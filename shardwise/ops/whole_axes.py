"""Calling an op that needs some axes whole. The solver moves their shards to another axis if there is one."""

from __future__ import annotations

from typing import Any

from shardwise.layout import TensorSpec
from shardwise.ops.fallback import allow_gather
from shardwise.runtime.dispatch import Function
from shardwise.runtime.mode import mode
from shardwise.runtime.tensor import DistTensor


def never_silently_gathered(op: Function, name: str, *operands: DistTensor, **attrs: Any) -> Any:
    """Call `op`. Where no other axis can take the shards, the fallback's warning and limit hold."""
    call = op.look_up(operands, None, attrs)
    if call.cost and mode.implicit_comm:
        pairs = zip(call.inputs, call.ready, strict=True)
        if nbytes := sum(old.nbytes for old, new in pairs if old and new and _parts(new) == 1 < _parts(old)):
            allow_gather(name, nbytes)
    return op(*operands, **attrs)


def _parts(spec: TensorSpec) -> int:
    attr = spec.gathered or spec.attr
    return attr.mesh.count(attr.sharded_dims)
