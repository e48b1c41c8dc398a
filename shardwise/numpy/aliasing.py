"""NumPy's functions that give views, that ask about memory, or that need only a shape and dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardwise.errors import ArgumentError
from shardwise.numpy.arrays import Distributed, Scalar, Small, as_laid_out, from_tensor
from shardwise.numpy.creation import asarray, zeros_like
from shardwise.numpy.dispatch import (
    Operands,
    call_function,
    holds_tensors,
    overrides,
    split_factor,
)
from shardwise.numpy.views import Derived, Part, View, common_order, probe, whole_view
from shardwise.ops.shape.axes import reshape as reshape_tensor
from shardwise.runtime.mode import switched

_SELECTING = (
    "array_split dsplit expand_dims flip fliplr flipud hsplit matrix_transpose moveaxis permute_dims "
    "rollaxis rot90 split squeeze swapaxes transpose vsplit"
)


def _for_distributed(*functions: Any) -> Callable[[Any], Any]:
    """Override functions for the calls whose first argument is distributed."""

    def register(override: Any) -> Any:
        overrides(*functions)(
            lambda *args, **options: (
                override(*args, **options) if args and type(args[0]) is Distributed else NotImplemented
            )
        )
        return override

    return register


def selected(a: Distributed, function: Callable[[np.ndarray], Any]) -> Any:
    if not a.ndim and isinstance(function(probe((), ())), np.generic):
        return a[()]
    found = a._chain().select(function)
    return a._through(found) if isinstance(found, View) else type(found)(map(a._through, found))


def _numbers(args: Any) -> list[Any]:
    """Arguments that give positions, as plain values."""
    return [x.tolist() if type(x) in (Distributed, Scalar) else x for x in args]


def _selecting(function: Any) -> None:
    _for_distributed(function)(
        lambda a, *args, **options: selected(a, lambda p: function(p, *_numbers(args), **options))
    )


def _deriving(function: Any) -> None:
    def override(a: Distributed, *args: Any, writeable: bool = False, **options: Any) -> Any:
        def derived(value: Any) -> Any:
            with switched(released_layouts=False):
                return function(value, *args, **options)

        return a._through(Derived(a._chain(), derived))

    _for_distributed(function)(override)


def _at_least(function: Any, ndim: int) -> None:
    def one(a: Any) -> Any:
        if type(a) is not Distributed:
            return Operands((asarray(a),), {}).call(function)
        return a if a.ndim >= ndim else selected(a, function)

    overrides(function)(lambda *arrays: one(*arrays) if len(arrays) == 1 else tuple(map(one, arrays)))


def _describing(function: Any) -> None:
    def stand_in(a: Any) -> Any:
        return np.broadcast_to(np.zeros((), a.dtype), a.shape) if type(a) in (Distributed, Scalar) else a

    overrides(function)(lambda *args, **options: function(*map(stand_in, args), **options))


for _function in (*(getattr(np, name) for name in _SELECTING.split()), np.linalg.matrix_transpose):
    _selecting(_function)
for _function in (np.broadcast_to, np.diagonal, np.linalg.diagonal, sliding_window_view):
    _deriving(_function)
for _ndim, _function in enumerate((np.atleast_1d, np.atleast_2d, np.atleast_3d), 1):
    _at_least(_function, _ndim)
for _function in (np.shape, np.ndim, np.size, np.result_type, np.common_type, np.iscomplexobj, np.isrealobj):
    _describing(_function)


_for_distributed(np.isfortran)(lambda a: a.flags.fnc)


@overrides(np.isscalar)
def _isscalar(element: Any) -> bool:
    return type(element) is Scalar or np.isscalar(element)


@_for_distributed(np.unstack)
def _unstack(x: Any, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(np.moveaxis(x, axis, 0))


@overrides(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    if type(v) is Distributed and v.ndim == 2:
        return np.diagonal(v, k)
    if type(v) is Small and v.ndim == 1:
        rows = split_factor(v, (len(v) + abs(k)) ** 2, v.dtype)
        return NotImplemented if rows is None else call_function(np.diag, (rows, k), {})
    return NotImplemented


@overrides(np.broadcast_arrays)
def _broadcast_arrays(*args: Any, subok: bool = False) -> Any:
    if not holds_tensors(args):
        return NotImplemented
    arrays = list(map(asarray, args))
    shape = np.broadcast_shapes(*(a.shape for a in arrays))
    return tuple(a if a.shape == shape else call_function(np.broadcast_to, (a, shape), {}) for a in arrays)


@overrides(np.einsum)
def _einsum(*operands: Any, **options: Any) -> Any:
    """With one operand and no sum, NumPy gives a view. Ours is read-only if it takes a diagonal."""
    if len(operands) != 2 or options or type(operands[1]) is not Distributed:
        return NotImplemented
    subscripts, a = operands
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    letters = given.replace(".", "")
    repeats = len(set(letters)) < len(letters)
    if set(letters) != set(wanted) - {"."} if arrow else repeats:
        return NotImplemented
    if repeats:
        return a._through(Derived(a._chain(), lambda value: np.einsum(subscripts, value)))
    return selected(a, lambda p: np.einsum(subscripts, p))


def _is_fortran(a: Distributed, order: Any) -> bool:
    if order not in ("C", "F", "A", "c", "f", "a", None):
        raise ArgumentError(f"order is 'C', 'F' or 'A', not {order!r}")
    view = a._chain()
    is_only_fortran = order in ("A", "a") and view.is_contiguous("F") and not view.is_contiguous("C")
    return order in ("F", "f") or is_only_fortran


@_for_distributed(np.reshape)
def reshape(a: Distributed, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    shape = probe(a.shape, (0,) * a.ndim).reshape(shape).shape
    if not a.size:
        return a._through(whole_view(shape, a.dtype))
    if _is_fortran(a, order):
        return reshape(a.T, shape[::-1], copy=copy).T
    if not copy and (view := a._chain().reshaped(shape)):
        return a._through(view)
    if copy is False:
        raise ArgumentError("Unable to avoid creating a copy while reshaping.")
    value = reshape_tensor(a._read(), shape)
    return from_tensor(value, (value,)) if shape else as_laid_out(value)


@_for_distributed(np.ravel)
def ravel(a: Distributed, order: Any = "C", copy: bool = False) -> Any:
    if not a.size:
        return reshape(a, 0)
    if order in ("K", "k"):
        a = a.transpose(common_order([a]))
    elif _is_fortran(a, order):
        a = a.T
    return reshape(a, -1, copy=copy or not a._chain().is_contiguous("C"))


@_for_distributed(np.real)
def real(val: Distributed) -> Any:
    return val._through(Part(val._chain(), True)) if val.dtype.kind == "c" else val


@_for_distributed(np.imag)
def imag(val: Distributed) -> Any:
    if val.dtype.kind == "c":
        return val._through(Part(val._chain(), False))
    zeros = zeros_like(val)
    zeros.flags.writeable = False
    return zeros


@_for_distributed(np.nan_to_num)
def _nan_to_num(x: Distributed, copy: bool = True, *args: Any, **options: Any) -> Any:
    if copy:
        return NotImplemented
    x[...] = call_function(np.nan_to_num, (x, True, *args), options)
    return x


@overrides(np.may_share_memory)
def _may_share_memory(a: Any, b: Any, max_work: Any = None) -> Any:
    if Distributed not in (type(a), type(b)):
        return NotImplemented
    return type(a) is type(b) and a._base is b._base


@overrides(np.shares_memory)
def _shares_memory(a: Any, b: Any, max_work: Any = None) -> Any:
    if (may_share := _may_share_memory(a, b)) is not True:
        return may_share
    # Mark what one view covers, and look through the other.
    written, read = sorted((a._chain(), b._chain()), key=lambda view: not view.writeable)
    if not written.writeable:
        return True
    marks = np.zeros_like(a._base.tensor)
    written.write(marks, 1 + 1j if written.dtype.kind == "c" else 1)
    return bool(read.read(marks).any())
