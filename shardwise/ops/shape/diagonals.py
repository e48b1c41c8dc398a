"""Diagonals and traces. Each rank reads the piece of the diagonal that crosses its own rows or columns."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.errors import ShapeError
from shardwise.layout import Shape, normalize_axes
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.cost import STRIDED_VIEW
from shardwise.runtime.dispatch import declare
from shardwise.runtime.op import like_first
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor


def _factors(ndim: int, split: int, whole: int) -> tuple[tuple[int | None, ...], tuple[int, ...]]:
    """Of a tensor, and of its diagonal, which comes last."""
    others = [axis for axis in range(ndim) if axis not in (split, whole)]
    return tuple(None if axis == whole else axis for axis in range(ndim)), (*others, split)


def _diagonal_signature(x: Shape, *, split: int, whole: int) -> Signature:
    full, diagonal = _factors(len(x), split, whole)
    shape = tuple(x[axis] for axis in diagonal)
    return Signature((full,), (diagonal,), (shape,), linear=((0,),), only_moves=True)


def _embedding_signature(x: Shape, *, split: int, whole: int) -> Signature:
    full, diagonal = _factors(len(x) + 1, split, whole)
    shape = tuple(x[-1 if axis is None else diagonal.index(axis)] for axis in full)
    return Signature((diagonal,), (full,), (shape,), linear=((0,),))


def _diagonal_gradient(g: DistTensor, *_: Any, **axes: Any) -> tuple[DistTensor]:
    return (_embed_diagonal(g, **axes),)


@declare(
    "diagonal",
    _diagonal_signature,
    dtype=like_first,
    saves=(),
    gradient=_diagonal_gradient,
    cost=STRIDED_VIEW,
)
def _diagonal(x: Array, *, split: int, whole: int, site: Site) -> Array:
    return x.diagonal(site.box[-1].start, split, whole).copy()


@declare(
    "embed_diagonal", _embedding_signature, dtype=like_first, saves=(),
    gradient=lambda g, *_, **axes: (_diagonal(g, **axes),),
)  # fmt: skip
def _embed_diagonal(x: Array, *, split: int, whole: int, site: Site) -> Array:
    xp = array_module(x)
    block, index = xp.zeros(site.shape, x.dtype), xp.arange(x.shape[-1])
    xp.moveaxis(block, (split, whole), (-2, -1))[..., index, index + site.box[split].start] = x
    return block


@implements(np.diagonal)
def diagonal(a: DistTensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> DistTensor:
    if a.ndim < 2:
        raise ShapeError(f"a diagonal needs at least two axes, but the shape is {a.shape}")
    rows, columns = normalize_axes((axis1, axis2), a.ndim)
    starts = {rows: max(-offset, 0), columns: max(offset, 0)}
    length = max(0, min(a.shape[axis] - start for axis, start in starts.items()))
    if not a.shape[rows] == a.shape[columns] == length:
        square = {axis: slice(start, start + length) for axis, start in starts.items()}
        a = a[tuple(square.get(axis, slice(None)) for axis in range(a.ndim))]
    whole, split = sorted((columns, rows), key=a.dist_attr.part_count)
    return _diagonal(a, split=split, whole=whole)


@implements(np.trace)
def trace(a: DistTensor, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> DistTensor:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@implements(np.diag)
def diag(v: DistTensor, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ShapeError(f"diag takes a vector or a matrix, but the shape is {v.shape}")
    if v.ndim == 2:
        return diagonal(v, k)
    square = _embed_diagonal(v, split=0, whole=1)
    above, below = max(k, 0), max(-k, 0)
    return np.pad(square, ((below, above), (above, below))) if k else square
