"""Scaled dot-product attention, split by batch, by heads or by positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import is_float, working_dtype
from shardwise.comm.plan import Transfer
from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.kernels.reference import attention as kernels
from shardwise.layout import DistAttr, Shape, box_shape
from shardwise.layout.splits import parts
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.nn.activations import as_float, check_dropout
from shardwise.ops.nn.attention_cost import Scoring
from shardwise.ops.nn.ring_attention import ring_attention
from shardwise.ops.random import bernoulli_operands
from shardwise.rules import Signature
from shardwise.runtime.call import Call, Site
from shardwise.runtime.dispatch import Function
from shardwise.runtime.mode import mode
from shardwise.runtime.moves import moved
from shardwise.runtime.op import like_first, promoted
from shardwise.runtime.operands import as_tensor, lift
from shardwise.runtime.tensor import DistTensor

_QUERIES = ("batch", "head", "query", None)
_KEYS = ("batch", "head", None, None)


def _check_shapes(q: Shape, k: Shape, v: Shape) -> None:
    if not len(q) == len(k) == len(v) == 4:
        fault = "each needs the axes (batch, heads, sequence, head size)"
    elif k[:3] != v[:3]:
        fault = "k and v need the same batch, heads and sequence"
    elif (q[0], q[3]) != (k[0], k[3]):
        fault = "q and k need the same batch and head size"
    elif not k[1] or q[1] % k[1]:
        fault = "the heads of q must be a multiple of those of k"
    else:
        return
    raise ShapeError(f"q, k and v have shapes {q}, {k} and {v}, but {fault}")


def _mask_axes(mask: Shape | None, scores: Shape) -> tuple[Any, ...] | None:
    if mask is None:
        return None
    lacking = 4 - len(mask)
    if lacking < 0 or any(given not in (1, full) for given, full in zip(mask, scores[lacking:], strict=True)):
        raise ShapeError(
            f"a mask of shape {mask} does not broadcast to (batch, heads, queries, keys) = {scores}"
        )
    return tuple(
        _QUERIES[axis] if length == scores[axis] else None for axis, length in enumerate(mask, lacking)
    )


def _signature(
    q: Shape, k: Shape, v: Shape, mask: Shape | None = None, key: Any = None, threshold: Any = None, **_: Any
) -> Signature:
    """`key` and `threshold` are those of dropout's draw."""
    _check_shapes(q, k, v)
    inputs = (_QUERIES, _KEYS, _KEYS, _mask_axes(mask, (*q[:3], k[2])), key and (None,), threshold)
    return Signature(inputs, (_QUERIES,), ((*q[:3], v[3]),))


def _scores_gradient_signature(*shapes: Any, **_: Any) -> Signature:
    """The operands of attention, and then its result's gradient."""
    q, k = shapes[:2]
    inputs = (*_signature(*shapes[:-1]).inputs, _QUERIES)
    return Signature(inputs, (_QUERIES,), ((*q[:3], k[2]),), linear=((6,),))


def _gradient_signature(*shapes: Any, shared_heads: bool = False, **_: Any) -> Signature:
    keys = ("batch", None, None, None) if shared_heads else _KEYS
    summed = frozenset(("query", "head") if shared_heads else ("query",))
    return replace(
        _scores_gradient_signature(*shapes),
        outputs=(_QUERIES, keys, keys),
        shapes=shapes[:3],
        reduced=(frozenset(), summed, summed),
    )


def _serving(heads: range, group: int) -> range:
    """The key-value heads that these query heads read."""
    first = -(-heads.start // group)
    return range(heads.start // group, -(-heads.stop // group)) if heads else range(first, first)


def _fetch_heads(inputs: Sequence[Any], *_: Any, **__: Any) -> dict[int, Transfer]:
    """Where a split of the query heads cuts through a group, both ranks need its key-value head."""
    q, k = inputs[:2]
    count, group = q.attr.part_count(1), max(q.shape[1] // k.shape[1], 1)
    wanted = tuple(_serving(heads, group) for heads in parts(q.shape[1], count))
    if wanted == parts(k.shape[1], count):
        return {}
    return {index: Transfer(inputs[index], k.attr, (None, wanted, None, None)) for index in (1, 2)}


def _runs(site: Site) -> Iterator[tuple[slice, slice]]:
    """This rank's query heads, in runs that share their key-value heads equally; at most three."""
    heads, group = site.input_boxes[0][1], site.inputs[0].shape[1] // site.inputs[1].shape[1]
    at, first = heads.start, heads.start // group
    while at < heads.stop:
        whole_groups = 0 if at % group else (heads.stop - at) // group
        stop = at + whole_groups * group if whole_groups else min(heads.stop, (at // group + 1) * group)
        yield (
            slice(at - heads.start, stop - heads.start),
            slice(at // group - first, -(-stop // group) - first),
        )
        at = stop


def _by_runs(
    kernel: Callable[..., Any], blocks: Sequence[Array], causal: bool, scale: float, site: Site
) -> list[Any]:
    """The kernel's result for each run. Axes that a mask lacks are put in."""
    (q, k), positions = site.inputs[:2], site.input_boxes[0][2]
    diagonal = k.shape[2] - q.shape[2] + positions.start if causal else None
    queries, keys, values, mask, key, threshold, *g = blocks
    if mask is not None:
        mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
    keep = None
    if key is not None:
        box = (*site.input_boxes[0][:3], range(k.shape[2]))
        keep = kernels.Survivors(key, threshold, (*q.shape[:3], k.shape[2]), box)
    if queries.shape[1] * k.shape[1] == keys.shape[1] * q.shape[1] > 0:
        return [kernel(queries, keys, values, mask, keep, *g, scale=scale, diagonal=diagonal)]
    return [
        kernel(
            *(queries[:, heads], keys[:, shared], values[:, shared]),
            mask if mask is None or mask.shape[1] == 1 else mask[:, heads],
            keep and keep.of_heads(heads),
            *(block[:, heads] for block in g),
            scale=scale,
            diagonal=diagonal,
        )
        for heads, shared in _runs(site)
    ]


def _joined(runs: Sequence[Array], like: Array, site: Site, output: int = 0) -> Array:
    """The runs as the block of an output. Heads of it that this rank has not touched are zero."""
    shape = box_shape(site.output_boxes[output])
    if len(runs) == 1 and runs[0].shape == shape:
        return runs[0]
    block = array_module(like).zeros(shape, site.outputs[output].dtype)
    at = 0
    if output and runs:
        group = site.inputs[0].shape[1] // site.inputs[1].shape[1]
        at = site.input_boxes[0][1].start // group - site.output_boxes[output][1].start
    for run in runs:
        block[:, at : at + run.shape[1]] = run
        at += run.shape[1]
    return block


def _forward_kernel(*blocks: Array, causal: bool, scale: float, site: Site) -> Array:
    # A fused kernel takes dropout's mask as an array, so it gets a band at a time.
    kernel = kernels.attend if blocks[4] is None else partial(kernels.in_bands, kernels.attend)
    return _joined(_by_runs(kernel, blocks, causal, scale, site), blocks[0], site)


def _scores_gradient_kernel(*blocks: Array, causal: bool, scale: float, site: Site) -> Array:
    return _joined(_by_runs(kernels.scores_gradient, blocks, causal, scale, site), blocks[0], site)


def _gradient_kernel(*blocks: Array, causal: bool, scale: float, site: Site, **_: Any) -> list[Array]:
    kernel = kernels.attend_gradient
    runs = _by_runs(
        kernel if blocks[4] is None else partial(kernels.gradient_in_bands, kernel),
        blocks,
        causal,
        scale,
        site,
    )
    return [_joined([run[output] for run in runs], blocks[0], site, output) for output in range(3)]


class _Gradient(Function):
    """Where ranks share a key-value head, each has only a term of its gradient."""

    def make_call(self, operands: Sequence[Any], layout: DistAttr | None, attrs: dict[str, Any]) -> Call:
        call = super().make_call(operands, layout, attrs)
        if _fetch_heads(call.ready):
            return super().make_call(operands, layout, {**attrs, "shared_heads": True})
        return call


def _wide(q: Array, *_: Any, **__: Any) -> np.dtype:
    return working_dtype(q.dtype)


_inputs_gradient = _Gradient(
    "attention_grad",
    _gradient_signature,
    _gradient_kernel,
    dtype=_wide,
    exchange=_fetch_heads,
    cost=Scoring(products=5, bands=3),
)
_mask_gradient = Function(
    "attention_mask_grad",
    _scores_gradient_signature,
    _scores_gradient_kernel,
    dtype=_wide,
    exchange=_fetch_heads,
    cost=Scoring(products=2, bands=3, is_banded=False),
)


def _gradient(g: DistTensor, out: Any, *inputs: Any, **attrs: Any) -> tuple[Any, ...]:
    layout = out.dist_attr
    return (
        *_inputs_gradient(*inputs, g, layout=layout, **attrs),
        lambda: _mask_gradient(*inputs, g, layout=layout, **attrs),
        None,
        None,
    )


_attention = Function(
    "attention",
    _signature,
    _forward_kernel,
    gradient=_gradient,
    saves=(0, 1, 2, 3, 4, 5),
    dtype=like_first,
    exchange=_fetch_heads,
    cost=Scoring(products=2, bands=2, gathers=True),
)


def _attend(q: DistTensor, k: DistTensor, *rest: Any, **attrs: Any) -> DistTensor:
    """A sequence that is split in q and k alike stays so."""
    attr, operands = q._spec.gathered or q._spec.attr, (q, k, *rest)
    if not (q.ndim == 4 == k.ndim and attr.dims_mapping[2] == k.dist_attr.dims_mapping[2] != ()):
        return _attention(*operands, **attrs)
    layout = DistAttr.of(q.mesh, (*attr.dims_mapping[:3], ()))
    ready: Any = _attention.look_up(operands, layout, attrs).ready
    has_learned_mask = getattr(operands[3], "requires_grad", False) and mode.records_grad
    is_plain = has_learned_mask or _fetch_heads(ready) or attr.part_count(2) == 1 or not q.size * k.size
    is_fully_sharded = any(x._spec.gathered for x in operands if type(x) is DistTensor)
    if is_plain or is_fully_sharded or not (mode.uses_rings and mode.implicit_comm):
        return _attention(*operands, layout=layout, **attrs)
    layouts = layout, layout, layout, ready[3] and ready[3].attr
    placed: Any = [
        x if x is None else moved(x, to, "attention") for x, to in zip(operands, layouts, strict=False)
    ]
    return ring_attention(*placed, *operands[4:], **attrs)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    mask: Any = None,
    scale: float | None = None,
    dropout: float = 0.0,
    rng: Any = None,
) -> DistTensor:
    """softmax(q @ k.mT * scale + mask) @ v, for tensors of shape (batch, heads, sequence, head size).

    k and v may have fewer heads than q; each then serves a run of consecutive query heads. With `causal`, a
    query sees no later key, and the last query lines up with the last key. `mask` broadcasts to (batch,
    heads, queries, keys): a boolean one is True where a query may look, and a float one is added. A query
    that sees no key gives zeros. `scale` is 1 / sqrt(head size) by default. `dropout` drops weights.
    """
    if not type(q) is type(k) is type(v) is DistTensor:
        model = next(o for o in lift((q, k, v, mask), "attention") if isinstance(o, DistTensor))
        q, k, v = (as_tensor(operand, model) for operand in (q, k, v))
    if not (q.dtype == k.dtype == v.dtype and is_float(q.dtype)):
        q, k, v = (as_float(operand, "attention") for operand in (q, k, v))
        dtype = promoted(q.dtype, k.dtype, v.dtype)
        q, k, v = (astype(operand, dtype) for operand in (q, k, v))
    if mask is not None and (mask := as_tensor(mask, q)).dtype != bool and not is_float(mask.dtype):
        raise DTypeError(
            f"attention: a mask is boolean or additive (float), not {mask.dtype}; for 0 and 1, pass mask != 0"
        )
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[-1], 1)) if q.ndim else 1.0
    elif not isinstance(scale, Real):
        raise ArgumentError(f"attention: scale is a number, not {scale!r}")
    if dropout == 0:
        return _attend(q, k, v, mask, None, None, causal=bool(causal), scale=float(scale))
    check_dropout(dropout, rng, "attention")
    _check_shapes(q.shape, k.shape, v.shape)
    draw = bernoulli_operands(rng, q, 1 - float(dropout))
    kept = _attend(q, k, v, mask, *draw, causal=bool(causal), scale=float(scale))
    return astype(kept * (1 / (1 - float(dropout)) if dropout < 1 else 0.0), q.dtype)
