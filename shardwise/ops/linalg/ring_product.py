"""A matrix product whose large operand passes around a ring, where the rule would gather it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.backend.dtypes import working_dtype
from shardwise.kernels.reference import products
from shardwise.layout import Shape, TensorSpec
from shardwise.ops import ring
from shardwise.ops.buckets import shard_bytes
from shardwise.ops.elementwise.ufuncs import _astype
from shardwise.rules import Signature
from shardwise.runtime.call import Call, Site
from shardwise.runtime.cost import PRODUCT, Product
from shardwise.runtime.moves import moved
from shardwise.runtime.tensor import DistTensor


@lru_cache(maxsize=1024)
def circling(call: Call, least_bytes: int) -> tuple[int, int] | None:
    """The operand and axis that the call would gather, if that would be its largest block."""
    specs: Any = call.inputs
    if call.reduce_first or any(spec.gathered or spec.ndim < 2 for spec in specs):
        return None
    for side in (1, 0):
        given, ready = specs[side], call.ready[side]
        assert ready is not None
        if given.attr.partial or shard_bytes(ready) < max(least_bytes, shard_bytes(call.output) + 1):
            continue
        for axis in (given.ndim - 2, given.ndim - 1):
            whole = [() if at == axis else dims for at, dims in enumerate(given.attr.dims_mapping)]
            if given.attr.part_count(axis) > 1 and ready.attr is given.attr.with_mapping(whole):
                return side, axis
    return None


def product(call: Call, operands: Sequence[DistTensor], side: int, axis: int) -> DistTensor:
    """What the call of matmul gives."""
    result, ready = call.output, call.ready[1 - side]
    assert ready is not None
    other, length = moved(operands[1 - side], ready.attr, "matmul"), operands[side].shape[axis]
    options = {"trans_x": False, "trans_y": False, **call.attrs, "side": side, "axis": axis, "length": length}
    wide = TensorSpec(result.shape, result.attr, working_dtype(result.dtype), result.device)
    factors = call.op.rule.signature([operand.shape for operand in operands], call.attrs).inputs
    options["factors"] = factors[1 - side], (None, *(factors[side] or ()))
    total: Any = None
    for step, pieces in ring.turns(ring.to_pieces(operands[side], axis), "matmul"):
        total = _add_piece(
            other, pieces, total, donate=(2,) if step else (), step=step, specs=(wide,), **options
        )
        del pieces  # Or a third piece would arrive while it is held.
    return total if wide is result else _astype(total, layout=result.attr, dtype=result.dtype)


def _add_piece_kernel(
    other: Array,
    pieces: Array,
    total: Any,
    *,
    side: int,
    axis: int,
    length: int,
    step: int,
    trans_x: bool,
    trans_y: bool,
    specs: Any,
    site: Site,
    **_: Any,
) -> Array:
    held, dtype = ring.held_part(site, site.inputs[1], length, step), specs[0].dtype
    piece, cut = ring.leading(pieces[0], axis, len(held)), slice(held.start, held.stop)
    x, y = (other, piece) if side else (piece, other)
    x, y = x.swapaxes(-1, -2) if trans_x else x, y.swapaxes(-1, -2) if trans_y else y
    is_last_axis = (axis == piece.ndim - 1) != (trans_y if side else trans_x)
    if is_last_axis == bool(side):
        # The piece gives some rows or columns of the result.
        total = buffers.empty_like(other, site.shape, dtype) if total is None else total
        total[(..., cut) if side else (..., cut, slice(None))] = products.product(x, y, dtype=dtype)
        return total
    x, y = (x[..., cut], y) if side else (x, y[..., cut, :])
    if total is None:
        return products.product(x, y, dtype=dtype)
    if y.ndim == 2:
        products.add_product(products.as_rows(total), products.as_rows(x).T, y)
    else:
        total += products.product(x, y, dtype=dtype)
    return total


_add_piece = ring.OnBlocks("matmul_piece", _add_piece_kernel, overwrites=(2,), cost=PRODUCT)


def scattered_product(x: DistTensor, y: DistTensor, result: TensorSpec, axis: int) -> DistTensor:
    """x.T @ y over all leading axes, where the mesh dims that split `axis` of the result split those."""
    spec = ring.pieces_spec(result, axis)
    terms = (_term(x, y, axis=axis, step=step, specs=(spec,)) for step in range(1, spec.shape[0] + 1))
    return ring.from_pieces(ring.summed(terms, "backward"), axis, result)


def _term_kernel(x: Array, y: Array, *, axis: int, step: int, specs: Any, site: Site) -> Array:
    factors = [products.as_rows(x), products.as_rows(y)]
    held = ring.held_part(site, specs[0], factors[axis].shape[1], step)
    factors[axis] = factors[axis][:, held.start : held.stop]
    return ring.padded(products.product(factors[0].T, factors[1], dtype=specs[0].dtype), axis, site.shape)


class _OverRows(Product):
    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape], signature: Signature) -> int:
        return 2 * math.prod(inputs[0][:-1]) * math.prod(outputs[0])


_term = ring.OnBlocks("matmul_term", _term_kernel, cost=_OverRows())
