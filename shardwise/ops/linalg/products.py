"""Chains and powers of matrix products."""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.ops.composing import composes, indices_along, tensors
from shardwise.ops.linalg.factorizations import require_matrices
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import mapped


@composes(np.linalg.outer)
def _outer_of_vectors(x1: Any, x2: Any, /) -> Any:
    a, b = tensors(x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"linalg.outer takes two vectors, but the shapes are {a.shape} and {b.shape}")
    return np.outer(a, b)


@composes(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    chain = tensors(*arrays)
    if len(chain) < 2:
        raise ArgumentError("multi_dot takes two or more arrays")
    if len(chain) == 2:
        return np.dot(*chain)
    if any(x.ndim != 2 for x in chain[1:-1]) or not {chain[0].ndim, chain[-1].ndim} <= {1, 2}:
        raise ShapeError(f"multi_dot takes matrices, or vectors at the ends: {[x.shape for x in chain]}")
    sides = [len(chain[0]) if chain[0].ndim == 2 else 1, *map(len, chain[1:]), (*chain[-1].shape, 1)[1]]

    @cache
    def best_cut(start: int, stop: int) -> tuple[int, int]:
        """The fewest multiplications for a stretch of the chain, and where its last product lies."""
        costs = [
            (best_cut(start, cut)[0] + best_cut(cut, stop)[0] + sides[start] * sides[cut] * sides[stop], cut)
            for cut in range(start + 1, stop)
        ]
        return min(costs, default=(0, start))

    def product(start: int, stop: int) -> Any:
        cut = best_cut(start, stop)[1]
        return chain[start] if cut == start else product(start, cut) @ product(cut, stop)

    return product(0, len(chain))


@composes(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    require_matrices(a.shape, square=True)
    if not hasattr(n, "__index__"):
        raise DTypeError(f"matrix_power takes an integer exponent, not {n!r}")
    n = operator.index(n)
    if n < 0:
        return matrix_power(np.linalg.inv(a), -n)
    if n == 0:
        return np.full_like(a, indices_along(a, -2)[:, None] == indices_along(a, -1))
    if n == 1:
        return a.copy()
    root = matrix_power(a, n // 2)
    return root @ root @ a if n % 2 else root @ root


@implements(np.einsum_path)
def einsum_path(*operands: Any, optimize: Any = "greedy") -> Any:
    """The path follows from the shapes alone."""
    stand_ins = mapped(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), operands, DistTensor)
    return np.einsum_path(*stand_ins, optimize=optimize)
