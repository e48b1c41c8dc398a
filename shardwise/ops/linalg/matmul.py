"""Matrix products, and a linear layer's weight gradient fused with its accumulation."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardwise.backend.devices import Array
from shardwise.backend.dtypes import working_dtype
from shardwise.errors import ShapeError
from shardwise.kernels.reference import products
from shardwise.layout import Shape
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.linalg import ring_product
from shardwise.ops.reductions.basic import spread
from shardwise.ops.ring import with_gradient
from shardwise.rules import Signature
from shardwise.runtime.call import Call
from shardwise.runtime.cost import PRODUCT
from shardwise.runtime.dispatch import Function, bind
from shardwise.runtime.mode import mode
from shardwise.runtime.op import promoted
from shardwise.runtime.operands import all_tensors
from shardwise.runtime.registry import implements
from shardwise.runtime.tape import Accumulable
from shardwise.runtime.tensor import DistTensor

# A smaller operand is gathered: one transfer and one product take less time than several.
RING_FROM_BYTES = 8 * 1024**2


def _matmul_signature(x: Shape, y: Shape, *, trans_x: bool = False, trans_y: bool = False) -> Signature:
    if not x or not y:
        raise ShapeError(
            f"operands need at least one axis, but have shapes {x} and {y}; scale with * instead"
        )
    left = "k" if len(x) == 1 else "...km" if trans_x else "...mk"
    right = "k" if len(y) == 1 else "...nk" if trans_y else "...kn"
    result = "..." + "m" * (len(x) > 1) + "n" * (len(y) > 1)
    return Signature.parse(f"{left},{right}->{result}", (x, y), linear=((0,), (1,)))


def _matmul_gradient(
    g: DistTensor, _: Any, x: DistTensor, y: DistTensor, trans_x: bool = False, trans_y: bool = False
) -> tuple[Any, Any]:
    if x.ndim == 1 or y.ndim == 1:
        return (
            lambda: _beside_vector(g, x, y, trans_x, trans_y),
            lambda: _beside_vector(g, y, x, not trans_y, not trans_x),
        )

    def dx() -> DistTensor:
        return matmul(y, g, trans_x=trans_y, trans_y=True) if trans_x else matmul(g, y, trans_y=not trans_y)

    def dy() -> DistTensor:
        return matmul(g, x, trans_x=True, trans_y=trans_x) if trans_y else matmul(x, g, trans_x=not trans_x)

    if y.ndim == 2 and not trans_x:
        return dx, weight_gradient(g, x) if trans_y else weight_gradient(x, g)
    return dx, dy


def _beside_vector(g: DistTensor, x: DistTensor, y: DistTensor, k_first: bool, y_k_last: bool) -> DistTensor:
    """The gradient of x in a product with a vector. The flags tell which of the last two axes is k."""
    if x.ndim == y.ndim:
        return g * y
    matrix, k_last = (y, y_k_last) if x.ndim == 1 else (x, not k_first)
    repeated = spread(g, matrix, -1 if k_last else -2)
    if x.ndim == 1:
        k = y.ndim - (1 if k_last else 2)
        return (repeated * y).sum(tuple(axis for axis in range(y.ndim) if axis != k))
    return repeated * spread(y, x, tuple(a for a in range(x.ndim) if a != x.ndim - (1 if k_last else 2)))


_matmul = Function(
    "matmul",
    _matmul_signature,
    products.matmul,
    gradient=_matmul_gradient,
    saves=(0, 1),
    dtype=lambda x, y, **_: promoted(np.asarray(x), np.asarray(y)),
    cost=PRODUCT,
)


@implements(np.matmul, np.linalg.matmul)
def matmul(x: Any, y: Any, *, trans_x: bool = False, trans_y: bool = False) -> DistTensor:
    """NumPy's `matmul`, of operands whose last two axes are first swapped if asked."""
    attrs = {"trans_x": trans_x, "trans_y": trans_y} if trans_x or trans_y else {}
    if (
        type(x) is DistTensor is type(y)
        and (x._spec.nbytes >= RING_FROM_BYTES or y._spec.nbytes >= RING_FROM_BYTES)
        and (call := _matmul.look_up((x, y), None, attrs)).cost
        and mode.uses_rings
        and mode.implicit_comm
        and (circling := ring_product.circling(call, RING_FROM_BYTES))
    ):
        return _around_ring(call, x, y, *circling)
    return bind(_matmul, (x, y), attrs)


def _around_ring(call: Call, x: DistTensor, y: DistTensor, side: int, axis: int) -> DistTensor:
    saved = x.detach(), y.detach()

    def gradient(g: DistTensor) -> tuple[Any, Any]:
        dx, dy = _matmul_gradient(g, None, *saved, **call.attrs)
        if side == 1 and saved[1].ndim == 2 and not call.attrs.get("trans_x"):
            factors = (g, saved[0]) if call.attrs.get("trans_y") else (saved[0], g)
            whole = fused_op.look_up(
                (*factors, None, None), None, {"multi_precision": True, "has_bias": False}
            )
            attr, split = whole.output.attr, saved[1].dist_attr
            owed, dims = set(attr.partial), set(split.dims_mapping[axis])
            if not whole.cost and dims <= owed and attr.reduced() is call.ready[1].attr:  # type: ignore[union-attr]
                result = whole.output.with_attr(split.with_partial(owed - dims))
                dy = partial(ring_product.scattered_product, *factors, result, axis)
        return dx, dy

    return with_gradient("matmul", ring_product.product(call, saved, side, axis), (x, y), gradient)


def _fused_signature(
    x: Shape,
    dout: Shape,
    dweight: Shape | None = None,
    dbias: Shape | None = None,
    *,
    multi_precision: bool = False,
    has_bias: bool = True,
) -> Signature:
    if x[:-1] != dout[:-1]:
        raise ShapeError(f"x and dout need the same leading axes, but have shapes {x} and {dout}")
    signature = Signature.parse("...i,...o,io,o->io,o", (x, dout, dweight, dbias))
    if has_bias:
        return replace(signature, linear=((1,),), addends={2: 0, 3: 1})
    return replace(
        signature,
        inputs=(*signature.inputs[:3], None if dbias is None else (None,)),
        outputs=(signature.outputs[0], None),
        shapes=(signature.shapes[0], None),
        linear=((0,), (1,)),
        addends={2: 0},
    )


def _fused_dtypes(
    x: Array, dout: Array, dweight: Any, dbias: Any, *, multi_precision: bool, has_bias: bool
) -> tuple[Any, Any]:
    def total(term: np.dtype, accumulator: Any) -> np.dtype:
        return promoted(working_dtype(term) if multi_precision else term, accumulator)

    return total(promoted(x, dout), dweight), total(dout.dtype, dbias) if has_bias else None


def _fused_gradient(g: Any, _: Any, x: DistTensor, dout: DistTensor, *__: Any, **___: Any) -> tuple[Any, ...]:
    g_weight, g_bias = g

    def for_dout() -> DistTensor:
        terms = [] if g_weight is None else [x @ g_weight]
        terms += [] if g_bias is None else [spread(g_bias, dout, tuple(range(dout.ndim - 1)))]
        return sum(terms[1:], terms[0])

    return (
        None if g_weight is None else lambda: matmul(dout, g_weight, trans_y=True),
        for_dout,
        g_weight,
        g_bias,
    )


fused_op = Function(
    "fused_linear_param_grad_add",
    _fused_signature,
    products.linear_param_grad_add,
    gradient=_fused_gradient,
    saves=(0, 1),
    dtype=_fused_dtypes,
    overwrites=(2, 3),
    cost=PRODUCT,
)


def fused_linear_param_grad_add(
    x: Any,
    dout: Any,
    dweight: Any = None,
    dbias: Any = None,
    *,
    multi_precision: bool = False,
    has_bias: bool = True,
) -> tuple[DistTensor, DistTensor | None]:
    """(dweight + x.T @ dout, dbias + dout.sum(0) or None), leading axes flattened. Changes no argument."""
    x, dout, dweight, dbias = all_tensors(
        (x, dout, dweight, dbias if has_bias else None), fused_op.name, optional=2
    )
    if dout.dtype != x.dtype and not has_bias:
        dout = astype(dout, promoted(x.dtype, dout.dtype))
    return fused_op(x, dout, dweight, dbias, multi_precision=multi_precision, has_bias=has_bias)


def weight_gradient(x: DistTensor, dout: DistTensor) -> Accumulable:
    """x.T @ dout over all leading axes, as one product."""

    def compute() -> DistTensor:
        return fused_op(x, dout, None, None, multi_precision=True, has_bias=False)[0]

    def add_to(total: DistTensor) -> DistTensor | None:
        attrs: dict[str, Any] = {
            "multi_precision": total.dtype != promoted(x.dtype, dout.dtype),
            "has_bias": False,
        }
        call = fused_op.look_up((x, dout, total, None), None, attrs)
        if call.cost or call.output is not total._spec:
            return None
        return fused_op(x, dout, total, None, donate=(2,), **attrs)[0]

    return Accumulable(compute, add_to)
