"""Two arrays contracted in one matrix product, folded in whatever order their memory already has."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import HALF_FLOATS
from shardwise.kernels.reference import products
from shardwise.layout import Shape


@dataclass(frozen=True)
class _Folding:
    """How an operand becomes a stack of matrices."""

    axes: tuple[int, ...]
    shape: Shape
    copies: bool
    transposed: bool

    def __call__(self, x: Array) -> Array:
        x = x.transpose(self.axes)
        x = (buffers.copy(x) if self.copies else x).reshape(self.shape)
        return x.swapaxes(-1, -2) if self.transposed else x


@dataclass(frozen=True)
class _Operand:
    term: str
    shape: Shape
    strides: tuple[int, ...]

    def length(self, letter: str) -> int:
        return self.shape[self.term.index(letter)]

    def stride(self, letter: str) -> int:
        return self.strides[self.term.index(letter)]

    def in_memory_order(self, letters: str) -> str:
        return "".join(sorted(letters, key=lambda letter: -self.stride(letter)))

    def merges(self, letters: str) -> bool:
        """Whether these axes, in this order, can be viewed as one."""
        long = [letter for letter in letters if self.length(letter) > 1]
        return all(self.stride(a) == self.stride(b) * self.length(b) for a, b in pairwise(long))

    def free_order(self, letters: str, inner: str) -> str:
        """`letters` as given, unless another order saves a copy."""
        stored = self.in_memory_order(letters)
        return stored if self.merges(inner) and self.merges(stored) and not self.merges(letters) else letters

    def folding(self, batch: str, rows: str, columns: str) -> _Folding:
        copies = not (self.merges(rows) and self.merges(columns))
        # A copy is fastest when the densest axis stays last.
        transposed = copies and self.in_memory_order(self.term)[-1] in rows
        groups = (*batch, columns, rows) if transposed else (*batch, rows, columns)
        axes = tuple(map(self.term.index, "".join(groups)))
        return _Folding(axes, tuple(math.prod(map(self.length, g)) for g in groups), copies, transposed)


@dataclass(frozen=True)
class _Plan:
    swapped: bool
    left: _Folding
    right: _Folding
    shape: Shape
    axes: tuple[int, ...]
    is_streamed: bool
    """No element is used twice and folding would not give one long dot product, so BLAS cannot help."""


@lru_cache(maxsize=1024)
def _plan(equation: str, x_shape: Shape, x_strides: Shape, y_shape: Shape, y_strides: Shape) -> _Plan:
    x_term, y_term, out = equation.replace("->", ",").split(",")
    x, y = _Operand(x_term, x_shape, x_strides), _Operand(y_term, y_shape, y_strides)
    swapped = bool(out) and out[-1] not in y_term
    if swapped:
        x, y = y, x
    batch = "".join(letter for letter in out if letter in x.term and letter in y.term)
    summed = "".join(letter for letter in x.term if letter not in out)
    inner = min(
        (x.in_memory_order(summed), y.in_memory_order(summed)),
        key=lambda order: sum(math.prod(operand.shape) for operand in (x, y) if not operand.merges(order)),
    )
    rows = x.free_order("".join(letter for letter in out if letter not in y.term), inner)
    columns = y.free_order("".join(letter for letter in out if letter not in x.term), inner)
    left, right = x.folding(batch, rows, inner), y.folding(batch, inner, columns)
    made = batch + rows + columns
    shape = (*map(x.length, batch + rows), *map(y.length, columns))
    is_streamed = not inner or (not rows + columns and (bool(batch) or left.copies or right.copies))
    return _Plan(swapped, left, right, shape, tuple(map(made.index, out)), is_streamed)


@lru_cache(maxsize=1024)
def _is_dot(equation: str, x_dtype: np.dtype, y_dtype: np.dtype) -> bool:
    x_term, y_term, out = equation.replace("->", ",").split(",")
    return x_term == y_term and not out and x_dtype == y_dtype and x_dtype.itemsize > 2


def contract(x: Array, y: Array, *, equation: str) -> Array:
    """Every letter of `equation` is in at least two of its three terms, and at most once in each.

    The result may be a transposed view.
    """
    are_dense = type(x) is np.ndarray and x.flags.c_contiguous and y.flags.c_contiguous
    if are_dense and _is_dot(equation, x.dtype, y.dtype):
        return np.asarray(x.ravel().dot(y.ravel()))
    plan = _plan(equation, x.shape, x.strides, y.shape, y.strides)
    dtype = x.dtype if x.dtype == y.dtype else np.result_type(x.dtype, y.dtype)
    if plan.is_streamed and x.dtype not in HALF_FLOATS and y.dtype not in HALF_FLOATS:
        return array_module(x).einsum(equation, x, y)
    if plan.swapped:
        x, y = y, x
    return products.product(plan.left(x), plan.right(y), dtype=dtype).reshape(plan.shape).transpose(plan.axes)


def stored_as(x: Array, *, order: tuple[int, ...]) -> Array:
    """The same array, with its axes in `order` in memory."""
    return buffers.contiguous(x.transpose(order)).transpose([order.index(axis) for axis in range(x.ndim)])
