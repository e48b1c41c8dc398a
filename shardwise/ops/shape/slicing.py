"""Reading and writing strided blocks of a tensor. Only elements that change ranks move."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.comm.plan import Transfer
from shardwise.comm.tiling import shared_regions
from shardwise.layout import Box, Shape, TensorSpec, box_shape, parts
from shardwise.ops.shape.axes import moving, reshape
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.cost import STRIDED_VIEW
from shardwise.runtime.dispatch import declare
from shardwise.runtime.op import like_first
from shardwise.runtime.operands import replicated
from shardwise.runtime.tape import Accumulable
from shardwise.runtime.tensor import DistTensor

Index = tuple[range | int | None, ...]
"""A basic index in normal form: an entry for each axis, and None for each new one."""


class Piece(NamedTuple):
    """The elements `take` of a tensor go to the places `to`. Along an axis, one element may fill many."""

    take: Box
    to: Box


def span(indices: range) -> range:
    """One spelling for equal ranges, so that every rank describes a transfer in the same words."""
    if len(indices) < 2:
        return range(indices[0], indices[0] + 1) if indices else range(0)
    return range(indices[0], indices[-1] + (1 if indices.step > 0 else -1), indices.step)


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def along(shape: Shape, axis: int, indices: range) -> Box:
    """All of `shape`, but only `indices` along one axis."""
    return (*whole(shape[:axis]), span(indices), *whole(shape[axis + 1 :]))


def fetching(spec: TensorSpec, wanted: Sequence[Sequence[range]]) -> Transfer:
    """Each rank gets, along each axis, the indices listed for its part of `spec`."""
    cuts = [tuple(map(span, axis)) for axis in wanted]
    custom = tuple(
        None if c == parts(length, len(c)) else c for c, length in zip(cuts, spec.shape, strict=True)
    )
    return Transfer(spec, spec.attr, custom if any(custom) else None)


def index_box(index: Index) -> Box:
    return tuple(
        range(entry, entry + 1) if isinstance(entry, int) else entry for entry in index if entry is not None
    )


def index_shape(index: Index) -> Shape:
    return tuple(1 if entry is None else len(entry) for entry in index if not isinstance(entry, int))


def _slice_signature(x: Shape, *, index: Index) -> Signature:
    labels = [position if isinstance(entry, range) else None for position, entry in enumerate(index)]
    old = tuple(label for label, entry in zip(labels, index, strict=True) if entry is not None)
    new = tuple(label for label, entry in zip(labels, index, strict=True) if not isinstance(entry, int))
    return moving([old], [new], [index_shape(index)], relocates=False)


def _slice_exchange(inputs: Any, outputs: Any, *, index: Index) -> dict[int, Transfer]:
    (spec,) = inputs
    wanted = [
        [indices[part.start : part.stop] for part in parts(len(indices), spec.attr.part_count(axis))]
        for axis, indices in enumerate(index_box(index))
    ]
    return {0: fetching(spec, wanted)}


def _slice_gradient(g: DistTensor, _: Any, x: TensorSpec, index: Index) -> tuple[Accumulable]:
    box = index_box(index)
    return (_placed(reshape(g, box_shape(box)), box, x),)


@declare(
    "slice",
    _slice_signature,
    exchange=_slice_exchange,
    dtype=like_first,
    gradient=_slice_gradient,
    cost=STRIDED_VIEW,
)
def sliced(x: Array, *, index: Index, site: Site) -> Array:
    return x.reshape(site.shape)


def _placed(g: DistTensor, box: Box, like: TensorSpec) -> Accumulable:
    """`g` at `box` of a tensor of zeros with the shards of `like`."""
    attrs: dict[str, Any] = {"shape": like.shape, "pieces": (Piece(whole(g.shape), box),)}
    owed = [dim for dim in g.dist_attr.partial if dim not in like.attr.sharded_dims]
    # Mesh dims on which only `g` is split go on splitting it, so that nothing is gathered here.
    taken = {*like.attr.sharded_dims, *owed}
    pairs = zip(like.attr.dims_mapping, g.dist_attr.dims_mapping, strict=True)
    mapping = [own + tuple(dim for dim in theirs if dim not in taken) for own, theirs in pairs]
    layout = like.attr.with_partial(owed, g.dist_attr.reduction).with_mapping(mapping)

    def add_to(total: DistTensor) -> DistTensor | None:
        if total.dist_attr is not layout or total.dtype != g.dtype or total.shape != like.shape:
            return None
        return assemble(total, g, layout=layout, adds=True, donate=(0,), **attrs)

    return Accumulable(lambda: assemble(None, g, layout=layout, **attrs), add_to)


def _assemble_signature(base: Shape | None, *sources: Shape, shape: Shape, **_: Any) -> Signature:
    axes = tuple(range(len(shape)))
    return moving([None if base is None else axes, *[axes] * len(sources)], [axes], [shape], relocates=False)


def _assemble_exchange(
    inputs: Any, outputs: Any, *, pieces: tuple[Piece, ...], **_: Any
) -> dict[int, Transfer]:
    (result,) = outputs

    def wanted(axis: int, take: range, to: range) -> list[range]:
        cuts = [
            shared_regions((part,), (to,))[1][0]
            for part in parts(result.shape[axis], result.attr.part_count(axis))
        ]
        return [take[cut] if len(take) == len(to) else take[: len(to[cut])] for cut in cuts]

    return {
        number: fetching(
            inputs[number], [wanted(*entry) for entry in zip(range(result.ndim), *piece, strict=True)]
        )
        for number, piece in enumerate(pieces, 1)
    }


def _assemble_gradient(
    g: DistTensor,
    _: Any,
    base: Any,
    *sources: TensorSpec,
    shape: Shape,
    pieces: tuple[Piece, ...],
    adds: bool = False,
) -> list[Any]:
    def for_base() -> DistTensor:
        zero = replicated(np.zeros((1,) * g.ndim, g.dtype), g.mesh, g.device)
        holes = tuple(Piece(whole(zero.shape), piece.to) for piece in pieces)
        return assemble(g, *[zero] * len(holes), layout=g.dist_attr, shape=shape, pieces=holes)

    def for_source(source: TensorSpec, piece: Piece) -> DistTensor:
        taken = sliced(g, index=piece.to)
        repeated = tuple(axis for axis, indices in enumerate(piece.take) if len(indices) != taken.shape[axis])
        taken = taken.sum(repeated, keepdims=True) if repeated else taken
        return taken if piece.take == whole(source.shape) else _placed(taken, piece.take, source)()

    return [
        g if adds else for_base,
        *(partial(for_source, *pair) for pair in zip(sources, pieces, strict=True)),
    ]


@declare(
    "assemble", _assemble_signature, exchange=_assemble_exchange, gradient=_assemble_gradient, overwrites=(0,)
)
def assemble(
    base: Array | None,
    *sources: Array,
    shape: Shape,
    pieces: tuple[Piece, ...],
    adds: bool = False,
    site: Site,
) -> Array:
    """`base`, or else zeros, with a piece of each source written in. Pieces do not overlap."""
    new_block, places = site.once(_places, shape, pieces)
    if base is None:
        base = new_block()
    for index, place in enumerate(places):
        if adds:
            base[place] += sources[index]
        else:
            base[place] = sources[index]
    return base


def _places(site: Site, shape: Shape, pieces: tuple[Piece, ...]) -> tuple[Callable[[], Array], list[Any]]:
    result = site.outputs[0]
    new_block = buffers.allocator(site.shape, result.dtype, result.device)

    def zeros() -> Array:
        block = new_block()
        block.fill(0)
        return block

    is_covered = sum(math.prod(box_shape(piece.to)) for piece in pieces) == math.prod(shape)
    return new_block if is_covered else zeros, [shared_regions(site.box, p.to)[0] or ... for p in pieces]
