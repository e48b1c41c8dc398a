"""einsum and NumPy's other contractions, as diagonals, sums and products of two tensors at a time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shardwise.backend.dtypes import as_dtype
from shardwise.errors import DTypeError, ShapeError
from shardwise.kernels.reference import contraction
from shardwise.layout import Shape, TensorSpec, normalize_axes
from shardwise.ops.elementwise.ufuncs import astype, elementwise
from shardwise.ops.linalg.equations import LETTERS, Simplification, from_sublists, plan_einsum
from shardwise.ops.shape.diagonals import diagonal
from shardwise.rules import Signature
from shardwise.runtime.cache import memoized
from shardwise.runtime.cost import PRODUCT
from shardwise.runtime.dispatch import Function, bind
from shardwise.runtime.op import like_first, promoted
from shardwise.runtime.operands import SCALAR_TYPES, lift
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor


def _signature(*shapes: Shape, equation: str) -> Signature:
    return Signature.parse(equation, shapes, linear=tuple((index,) for index in range(len(shapes))))


def _gradient(g: DistTensor, _: Any, x: DistTensor, y: DistTensor, equation: str) -> tuple[Any, Any]:
    left, right, out = equation.replace("->", ",").split(",")
    if order := _matrix_order(left, right, out):
        # Both products below would otherwise make this same copy.
        g = _stored_as(g, order=order)
    return (
        lambda: _contract(g, y, equation=f"{out},{right}->{left}"),
        lambda: _contract(x, g, equation=f"{left},{out}->{right}"),
    )


@lru_cache(maxsize=1024)
def _matrix_order(left: str, right: str, out: str) -> tuple[int, ...] | None:
    """Where the result's axes from the two operands are interleaved, an order that sets them apart."""
    sides = [(letter in left) - (letter in right) for letter in out]
    if len(list(itertools.groupby(filter(None, sides)))) <= 2:
        return None
    return tuple(sorted(range(len(out)), key=lambda axis: (sides[axis] != 0, sides[axis] == sides[-1])))


_contract = Function(
    "einsum", _signature, contraction.contract, gradient=_gradient, saves=(0, 1), cost=PRODUCT
)
_stored_as = Function(
    "stored_as",
    elementwise(linear=((0,),), only_moves=True),
    contraction.stored_as,
    gradient=lambda g, *_, **__: (g,),
    saves=(),
    dtype=like_first,
)


@implements(np.einsum)
def einsum(
    *operands: Any, dtype: Any = None, order: str = "K", casting: Any = "safe", optimize: Any = False
) -> DistTensor:
    """NumPy's `einsum`: einsum("bsd,dthe->tbhse", x, w). The order of products is always optimized."""
    if not operands or not isinstance(operands[0], str):
        operands = from_sublists(operands)
    tensors = _tensors(operands[1:], "einsum")
    plan = plan_einsum(operands[0], *[tensor.shape for tensor in tensors])
    if dtype is not None or not plan.is_one_product:
        result = promoted(*[tensor.dtype for tensor in tensors]) if dtype is None else as_dtype(dtype)
        pairs = zip(tensors, plan.simplifications, strict=True)
        tensors = [_simplified(tensor, steps, result, casting) for tensor, steps in pairs]
    for first, second, equation in plan.products:
        y, x = tensors.pop(second), tensors.pop(first)
        tensors.append(_contract(x, y, equation=equation))
    return tensors[0] if plan.products else tensors[0].transpose(plan.axes)


def _tensors(operands: Sequence[Any], name: str) -> list[Any]:
    """NumPy's contractions give Python's numbers a dtype of their own, as they do to lists."""
    if operands and set(map(type, operands)) == {DistTensor}:
        return list(operands)
    return list(lift([np.asarray(x) if type(x) in SCALAR_TYPES else x for x in operands], name))


def _simplified(x: DistTensor, steps: Simplification, dtype: np.dtype, casting: Any) -> DistTensor:
    if not np.can_cast(x.dtype, dtype, casting):
        raise DTypeError(f"einsum: {x.dtype} cannot be cast to {dtype} under casting={casting!r}")
    for axes in steps.diagonals:
        x = diagonal(x, 0, *axes)
    return x.sum(steps.summed, dtype) if steps.summed else astype(x, dtype)


def _over_axes(name: str, a: DistTensor, b: DistTensor, a_axes: Shape, b_axes: Shape) -> DistTensor:
    return _contract(a, b, equation=_axes_equation(name, a.shape, b.shape, a_axes, b_axes))


@lru_cache(maxsize=1024)
def _axes_equation(name: str, a: Shape, b: Shape, a_axes: Shape, b_axes: Shape) -> str:
    a_axes, b_axes = normalize_axes(a_axes, len(a)), normalize_axes(b_axes, len(b))
    if [a[axis] for axis in a_axes] != [b[axis] for axis in b_axes]:
        raise ShapeError(f"{name}: axes {a_axes} of shape {a} do not match axes {b_axes} of shape {b}")
    left, shared = LETTERS[: len(a)], dict(zip(b_axes, a_axes, strict=True))
    right = "".join(LETTERS[shared.get(axis, len(a) + axis)] for axis in range(len(b)))
    out = "".join(letter for letter in left + right if (letter in left) != (letter in right))
    return f"{left},{right}->{out}"


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> DistTensor:
    a_axes, b_axes = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    a_axes, b_axes = (tuple(side) if np.iterable(side) else (side,) for side in (a_axes, b_axes))
    a, b = _tensors((a, b), "tensordot")
    return _over_axes("tensordot", a, b, a_axes, b_axes)


@implements(np.dot)
def dot(a: Any, b: Any) -> DistTensor:
    a, b = _tensors((a, b), "dot")
    return _over_axes("dot", a, b, (-1,), (-min(b.ndim, 2),)) if a.ndim and b.ndim else a * b


@implements(np.inner)
def inner(a: Any, b: Any) -> DistTensor:
    a, b = _tensors((a, b), "inner")
    return _over_axes("inner", a, b, (-1,), (-1,)) if a.ndim and b.ndim else a * b


@implements(np.vdot)
def vdot(a: Any, b: Any) -> DistTensor:
    if type(a) is not DistTensor or type(b) is not DistTensor:
        a, b = _tensors((a, b), "vdot")
    attrs = _vdot_attrs(a._spec, b._spec)
    if a._spec.shape != b._spec.shape:
        b = b.reshape(a.shape)
    return bind(_contract, (a.conj() if a._spec.dtype.kind == "c" else a, b), attrs)


@memoized
def _vdot_attrs(a: TensorSpec, b: TensorSpec) -> dict[str, Any]:
    if a.size != b.size:
        raise ShapeError(f"vdot needs equally many elements, but the shapes are {a.shape} and {b.shape}")
    return {"equation": f"{LETTERS[: a.ndim]},{LETTERS[: a.ndim]}->"}


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, *, axis: int = -1) -> DistTensor:
    a, b = (x if axis == -1 else np.moveaxis(x, axis, -1) for x in _tensors((x1, x2), "vecdot"))
    if a.shape[-1:] != b.shape[-1:]:
        raise ShapeError(f"vecdot: the vectors have lengths {a.shape[-1:]} and {b.shape[-1:]}")
    return einsum("...k,...k->...", a.conj() if a.dtype.kind == "c" else a, b)


@implements(np.outer)
def outer(a: Any, b: Any) -> DistTensor:
    a, b = (x if x.ndim == 1 else x.ravel() for x in _tensors((a, b), "outer"))
    return _over_axes("outer", a, b, (), ())
