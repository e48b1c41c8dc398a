"""A view is a chain of steps from a base tensor. Reading follows the chain, and writing goes back up it.

NumPy itself works out what a slice or transpose selects, and whether a reshape needs a copy. It is given a
probe: an array with strides, whose elements have no bytes.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from shardwise.errors import ShapeError
from shardwise.layout import Shape
from shardwise.ops.creation import zeros_for
from shardwise.ops.elementwise.in_place import write
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.indexing.keys import setitem
from shardwise.ops.shape.axes import check_broadcast, reshape, transpose, with_ndim
from shardwise.ops.shape.slicing import sliced, span, whole
from shardwise.runtime.access import alias
from shardwise.runtime.dispatch import bind
from shardwise.runtime.operands import as_tensor
from shardwise.runtime.tensor import DistTensor

Order = tuple[int, ...]
"""Axes from the one whose stride is longest to the shortest."""

_NO_BYTES = np.empty(1, np.dtype([]))


def probe(shape: Shape, strides: Sequence[int]) -> np.ndarray:
    return as_strided(_NO_BYTES, shape, strides)


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _dense_strides(shape: Sequence[int], unit: int) -> tuple[int, ...]:
    return tuple(itertools.accumulate(shape[::-1], operator.mul, initial=unit))[-2::-1]


def _inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def order_of(array: Any) -> Order:
    return tuple(sorted(range(len(array.shape)), key=lambda axis: -abs(array.strides[axis])))


def is_permuted(array: Any) -> bool:
    """Whether its strides are in another order than C's."""
    steps = [abs(stride) for stride, n in zip(array.strides, array.shape, strict=True) if stride and n > 1]
    return steps != sorted(steps, reverse=True)


def common_order(arrays: Sequence[Any]) -> Order:
    """The order that NumPy gives an elementwise result of these."""
    models = [probe(tuple(min(n, 2) for n in array.shape), array.strides) for array in arrays]
    flags: Any = [["readonly"]] * len(models) + [["writeonly", "allocate"]]
    dtypes: Any = [None] * len(models) + [np.uint8]
    return order_of(np.nditer([*models, None], ["zerosize_ok"], flags, dtypes).operands[-1])


class View:
    """By itself, all of the base. `strides` are those that NumPy's array would have."""

    writeable = True

    def __init__(self, shape: Shape, dtype: np.dtype, strides: Sequence[int]) -> None:
        self.shape, self.dtype, self.strides = shape, dtype, tuple(strides)
        self.is_permuted = is_permuted(self)

    def is_contiguous(self, order: str) -> bool:
        pairs = [(n, stride) for n, stride in zip(self.shape, self.strides, strict=True) if n != 1]
        pairs = pairs[::-1] if order == "F" else pairs
        return tuple(s for _, s in pairs) == _dense_strides([n for n, _ in pairs], self.dtype.itemsize)

    def read(self, base: DistTensor) -> DistTensor:
        return base

    def write(self, base: DistTensor, value: Any) -> None:
        """`view[...] = value`, for a number, or an array or tensor that broadcasts."""
        if type(value) is DistTensor and value.shape == base.shape and value.dtype == base.dtype:
            write(base, value, "setitem")
        else:
            setitem(base, ..., value)

    def edit(self, base: DistTensor, change: Callable[[DistTensor], Any]) -> Any:
        """Let `change` write to the view's value."""
        if type(self) is View:
            return change(base)
        value = alias(self.read(base))
        result = change(value)
        self.write(base, value)
        return result

    def select(self, function: Callable[[np.ndarray], Any]) -> Any:
        """The view, or views, for a NumPy function that slices, or moves, adds or drops axes."""
        frame, start, steps = self._position()
        given = probe(self.shape, steps)

        def decoded(found: Any) -> Any:
            if found is given:
                return self
            if not isinstance(found, np.ndarray):
                return type(found)(map(decoded, found))
            return Selection(frame, start + _address(found) - _address(given), found.shape, found.strides)

        return decoded(function(given))

    def _position(self) -> tuple[View, int, Sequence[int]]:
        """The view that is being selected from; and in its numbering, our first element and our steps."""
        return self, 0, _numbering(self.shape)

    def reshaped(self, shape: Shape) -> View | None:
        """None where NumPy would copy."""
        if [n for n in shape if n != 1] == [n for n in self.shape if n != 1]:
            return self.select(lambda array: array.reshape(shape))
        try:
            strides = np.reshape(probe(self.shape, self.strides), shape, copy=False).strides
        except ValueError:
            return None
        parent = self.parent if type(self) is Reshape else self
        return parent if parent.shape == shape else Reshape(parent, shape, strides)


@lru_cache(maxsize=1024)
def whole_view(shape: Shape, dtype: np.dtype, order: Order | None = None) -> View:
    order = tuple(range(len(shape))) if order is None else order
    strides = _dense_strides([shape[axis] for axis in order], dtype.itemsize)
    return View(shape, dtype, [strides[place] for place in _inverse(order)])


def _numbering(shape: Shape) -> tuple[int, ...]:
    """Strides with gaps, so that no two axes share one and a step tells which axis it is along."""
    return _dense_strides([length + 1 for length in shape], 1)


class Selection(View):
    """One slice and one transpose, however many made it."""

    def __init__(self, parent: View, start: int, shape: Shape, steps: Sequence[int]) -> None:
        units = _numbering(parent.shape)
        index: list[Any] = [start // unit % (n + 1) for unit, n in zip(units, parent.shape, strict=True)]
        sources: list[int | None] = [None] * len(shape)
        strides, steps = [0] * len(shape), list(steps)
        # An axis of length 1 is a slice if its step says so, and otherwise a new axis.
        for axis in sorted(range(len(shape)), key=lambda axis: shape[axis] < 2):
            along = next((i for i, unit in enumerate(units) if unit <= abs(steps[axis])), None)
            if along is not None and (shape[axis] > 1 or (steps[axis] in units and along not in sources)):
                first, step = index[along], steps[axis] // units[along]
                index[along] = span(range(first, first + shape[axis] * step, step))
                sources[axis], strides[axis] = along, step * parent.strides[along]
            else:
                steps[axis] = 0
        super().__init__(shape, parent.dtype, strides)
        self.parent, self.writeable, self._start, self._steps = parent, parent.writeable, start, steps

        # A new axis goes behind its left neighbour, so that it causes no transpose.
        anchors = list(itertools.accumulate(sources, lambda a, b: a if b is None else b, initial=-1))[1:]
        order = sorted(range(len(shape)), key=lambda axis: (anchors[axis], axis))
        for axis in reversed(order):
            if sources[axis] is None:
                index.insert(anchors[axis] + 1, None)
        self._axes = None if order == sorted(order) else (_inverse(order), tuple(order))
        self._attrs = None if tuple(index) == whole(parent.shape) else {"index": tuple(index)}
        self._key = tuple(
            slice(i.start, i.stop if i.stop >= 0 else None, i.step) if type(i) is range else i for i in index
        )

    def _position(self) -> tuple[View, int, Sequence[int]]:
        return self.parent, self._start, self._steps

    def is_same(self, other: View | None) -> bool:
        return type(other) is Selection and (self.shape, self._position()) == (other.shape, other._position())

    def read(self, base: DistTensor) -> DistTensor:
        value = self.parent.read(base)
        if self._attrs is not None:
            value = bind(sliced, (value,), self._attrs)
        return value if self._axes is None else transpose(value, self._axes[0])

    def write(self, base: DistTensor, value: Any) -> None:
        if self._axes is not None and np.ndim(value):
            value = transpose(_fitted(value, self, base), self._axes[1])
        if self._attrs is None:
            self.parent.write(base, value)
        else:
            self.parent.edit(base, lambda target: setitem(target, self._key, value))


def _fitted(value: Any, view: View, base: DistTensor) -> DistTensor:
    """As a tensor with the view's dtype and number of axes."""
    if type(value) is not DistTensor:
        value = as_tensor(np.asarray(value, view.dtype), base)
    extra = value.ndim - len(view.shape)
    if extra > 0 and math.prod(value.shape[:extra]) == 1:
        value = reshape(value, value.shape[extra:])
    check_broadcast(value.shape, view.shape)
    return with_ndim(astype(value, view.dtype), len(view.shape))


def _spread(value: Any, view: View, base: DistTensor) -> DistTensor:
    """As a tensor with the view's dtype and shape."""
    value = _fitted(value, view, base)
    if value.shape == view.shape:
        return value
    spread = zeros_for(view.read(base))
    setitem(spread, ..., value)
    return spread


class Reshape(View):
    def __init__(self, parent: View, shape: Shape, strides: Sequence[int]) -> None:
        super().__init__(shape, parent.dtype, strides)
        self.parent, self.writeable = parent, parent.writeable

    def read(self, base: DistTensor) -> DistTensor:
        return reshape(self.parent.read(base), self.shape)

    def write(self, base: DistTensor, value: Any) -> None:
        if np.ndim(value):
            value = reshape(_spread(value, self, base), self.parent.shape)
        self.parent.write(base, value)


class Reinterpretation(View):
    """The same bytes as another dtype."""

    def __init__(self, parent: View, dtype: np.dtype) -> None:
        shape, strides, old = parent.shape, parent.strides, parent.dtype.itemsize
        if dtype.itemsize != old:
            if not shape or (shape[-1] > 1 and strides[-1] != old) or shape[-1] * old % dtype.itemsize:
                raise ShapeError(
                    f"to be viewed as {dtype}, the last axis must be contiguous and hold whole ones"
                )
            shape, strides = (*shape[:-1], shape[-1] * old // dtype.itemsize), (*strides[:-1], dtype.itemsize)
        super().__init__(shape, dtype, strides)
        self.parent, self.writeable = parent, parent.writeable

    def read(self, base: DistTensor) -> DistTensor:
        return self.parent.read(base).view(self.dtype)

    def write(self, base: DistTensor, value: Any) -> None:
        self.parent.write(base, _spread(value, self, base).view(self.parent.dtype))


class Part(View):
    """The real or the imaginary part."""

    def __init__(self, parent: View, is_real: bool) -> None:
        super().__init__(parent.shape, np.finfo(parent.dtype).dtype, parent.strides)
        self.parent, self.writeable, self._is_real = parent, parent.writeable, is_real

    def read(self, base: DistTensor) -> DistTensor:
        value = self.parent.read(base)
        return value.real if self._is_real else value.imag

    def write(self, base: DistTensor, value: Any) -> None:
        old, new = self.parent.read(base), _fitted(value, self, base)
        real, imag = (new, old.imag) if self._is_real else (old.real, new)
        # 1j * inf has a real part of NaN.
        turned = 1j * np.where(np.isfinite(imag), imag, 0)
        for found, number in ((np.isnan(imag), np.nan), (imag == np.inf, np.inf), (imag == -np.inf, -np.inf)):
            turned = np.where(found, complex(0, number), turned)
        self.parent.write(base, real + turned)


class Derived(View):
    """A view that NumPy makes read-only, such as a diagonal. `function` takes a tensor or an array."""

    writeable = False

    def __init__(self, parent: View, function: Callable[[Any], Any]) -> None:
        found = function(probe(parent.shape, parent.strides))
        super().__init__(found.shape, parent.dtype, found.strides)
        self.parent, self._function = parent, function

    def read(self, base: DistTensor) -> DistTensor:
        return self._function(self.parent.read(base))
