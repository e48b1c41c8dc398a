"""Small allreduces, whose time is all latency, packed into one message."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.comm.plan import Transfer
from shardwise.layout import DistAttr, Shape, TensorSpec, box_shape
from shardwise.rules import Signature
from shardwise.runtime.call import Call, Site
from shardwise.runtime.cost import DENSE_VIEW
from shardwise.runtime.dispatch import Function
from shardwise.runtime.moves import reduced
from shardwise.runtime.tensor import DistTensor

BUCKET_BYTES = 8 * 1024**2


@dataclass(eq=False)
class Bucket:
    deadline: int
    """When the first of the results is needed."""
    members: list[Any] = field(default_factory=list)
    nbytes: int = 0


class Bucketer:
    """Sorts partial sums, in the order in which they come, into those that can travel together."""

    def __init__(self) -> None:
        self.buckets: list[Bucket] = []
        self._filling: dict[Any, Bucket] = {}

    def add(self, member: Any, spec: TensorSpec, ready: int = 0, needed: int = 1) -> Bucket:
        kind = (spec.mesh, tuple(spec.attr.partial.items()), spec.dtype, spec.device)
        bucket = self._filling.get(kind)
        if bucket is None or ready >= bucket.deadline or bucket.nbytes >= BUCKET_BYTES:
            bucket = self._filling[kind] = Bucket(needed)
            self.buckets.append(bucket)
        bucket.members.append(member)
        bucket.nbytes += shard_bytes(spec)
        bucket.deadline = min(bucket.deadline, needed)
        return bucket


def shard_bytes(spec: TensorSpec) -> int:
    return spec.nbytes // spec.mesh.count(spec.attr.sharded_dims)


class _Pack(Function):
    """Joins each rank's blocks into one row of a matrix, whatever their shards. The rows stay partial."""

    def make_call(self, operands: Sequence[Any], layout: DistAttr | None, attrs: dict[str, Any]) -> Call:
        first = operands[0]
        ready = [spec.with_attr(spec.attr.with_partial(first.attr.partial)) for spec in operands]
        dims = tuple(sorted({dim for spec in operands for dim in spec.attr.sharded_dims}))
        # The first part of an axis is never shorter than another.
        width = sum(math.prod(spec.local_shape(spec.mesh.ranks[0])) for spec in operands)
        attr = first.attr.with_mapping((dims, ()))
        packed = TensorSpec((first.mesh.count(dims), width), attr, first.dtype, first.device)
        return Call(self, attrs, tuple(operands), tuple(ready), _moves(operands, ready), (packed,))


class _Unpack(Function):
    def make_call(self, operands: Sequence[Any], layout: DistAttr | None, attrs: dict[str, Any]) -> Call:
        return Call(self, attrs, tuple(operands), tuple(operands), (), attrs["specs"])


def _moves(given: Sequence[TensorSpec], ready: Sequence[TensorSpec]) -> tuple[tuple[int, Transfer], ...]:
    pairs = enumerate(zip(given, ready, strict=True))
    return tuple((index, Transfer(old, new.attr)) for index, (old, new) in pairs if old is not new)


def _pack_signature(*shapes: Shape) -> Signature:
    whole = tuple((None,) * len(shape) for shape in shapes)
    linear = (tuple(range(len(shapes))),)
    return Signature(whole, ((None, None),), ((1, sum(map(math.prod, shapes))),), linear=linear)


def _unpack_signature(packed: Shape, *, specs: tuple[TensorSpec, ...]) -> Signature:
    shapes = tuple(spec.shape for spec in specs)
    return Signature(((None, None),), tuple((None,) * len(shape) for shape in shapes), shapes)


def _pack_blocks(*blocks: Array, site: Site) -> Array:
    packed, start = buffers.empty_like(blocks[0], site.shape), 0
    for block in blocks:
        packed[0, start : start + block.size] = block.reshape(-1)
        start += block.size
    packed[0, start:] = 0
    return packed


def _unpack_blocks(packed: Array, *, specs: tuple[TensorSpec, ...], site: Site) -> list[Array]:
    blocks, start = [], 0
    for shape in map(box_shape, site.output_boxes):
        blocks.append(packed[0, start : (start := start + math.prod(shape))].reshape(shape))
    return blocks


pack_op = _Pack("pack", _pack_signature, _pack_blocks)
unpack_op = _Unpack("unpack", _unpack_signature, _unpack_blocks, cost=DENSE_VIEW)


def reduced_together(tensors: Sequence[DistTensor], cause: str) -> Sequence[DistTensor]:
    """Tensors of one mesh, dtype and device that owe a sum over the same dims, in one allreduce."""
    if len(tensors) == 1:
        return [reduced(tensors[0], cause)]
    specs = tuple([tensor._spec.with_attr(tensor._spec.attr.reduced()) for tensor in tensors])
    return unpack_op(reduced(pack_op(*tensors), cause), specs=specs)
