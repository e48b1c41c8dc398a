"""The ops behind the optimizers: updates in place, and packing small gradients into one message."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.comm.plan import Transfer
from shardwise.kernels.reference import optimizer
from shardwise.layout import DistAttr, Shape, TensorSpec, box_shape
from shardwise.rules import Signature
from shardwise.runtime.call import Call, Site
from shardwise.runtime.cost import DENSE_VIEW
from shardwise.runtime.dispatch import Function
from shardwise.runtime.moves import reduced
from shardwise.runtime.tensor import DistTensor


def _update_signature(grad: Shape, ids: Shape | None, numbers: Shape, *changed: Shape | None) -> Signature:
    axes = tuple(range(len(changed[0] or ())))
    outputs = tuple(None if shape is None else axes for shape in changed)
    given = (axes, None) if ids is None else ((None, *axes[1:]), (None,))
    return Signature((*given, (None,), *outputs), outputs, changed)


def _update_op(name: str, rule: Callable[..., None], states: int) -> Function:
    """(grad, ids, numbers, param, remainder, *state) -> the new (param, remainder, *state).

    With `ids`, `grad` has a row for each, and other rows stay as they are.
    """

    def kernel(grad: Array, ids: Any, numbers: Array, param: Array, *state: Any, site: Site) -> Any:
        if ids is None:
            optimizer.update(param, grad, numbers, *state, rule=rule)
        else:
            optimizer.update_rows(param, grad, numbers, *state, rule=rule, ids=ids, first=site.box[0].start)
        return param, *state

    return Function(
        name,
        _update_signature,
        kernel,
        dtype=lambda *inputs: tuple(None if value is None else value.dtype for value in inputs[3:]),
        overwrites=tuple(range(3, 5 + states)),
    )


sgd_update = _update_op("sgd_update", optimizer.sgd, states=1)
adamw_update = _update_op("adamw_update", optimizer.adamw, states=2)

sum_of_squares = Function(
    "sum_of_squares", "...->", optimizer.sum_of_squares, dtype=lambda _: np.dtype(np.float64)
)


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
        return Call(self, self.name, tuple(operands), tuple(ready), _moves(operands, ready), (packed,))


class _Unpack(Function):
    def make_call(self, operands: Sequence[Any], layout: DistAttr | None, attrs: dict[str, Any]) -> Call:
        return Call(self, self.name, tuple(operands), tuple(operands), (), attrs["specs"])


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


_pack = _Pack("pack", _pack_signature, _pack_blocks)
_unpack = _Unpack("unpack", _unpack_signature, _unpack_blocks, cost=DENSE_VIEW)


def reduced_together(tensors: Sequence[DistTensor], cause: str) -> Sequence[DistTensor]:
    """Tensors of one mesh, dtype and device that owe a sum over the same dims, in one allreduce."""
    if len(tensors) == 1:
        return [reduced(tensors[0], cause)]
    specs = tuple([tensor._spec.with_attr(tensor._spec.attr.reduced()) for tensor in tensors])
    return _unpack(reduced(_pack(*tensors), cause), specs=specs)


def split_further(attr: DistAttr, shape: Shape, dims: tuple[int, ...]) -> DistAttr:
    """With `dims` on the first axis that they cut about evenly: early axes have contiguous parts."""
    mapping, count = list(attr.dims_mapping), attr.mesh.count(dims)
    lengths = [length / attr.part_count(axis) for axis, length in enumerate(shape)]
    even = (axis for axis, length in enumerate(lengths) if length >= 8 * count or length % count == 0)
    mapping[next(even, lengths.index(max(lengths)))] += dims
    return attr.with_mapping(mapping)
