"""Every elementwise ufunc, casts, and sums of many tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from shardwise.backend.devices import Array
from shardwise.backend.dtypes import as_dtype, is_float
from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.kernels.reference import casts
from shardwise.kernels.reference.sums import sum_arrays
from shardwise.layout import Shape
from shardwise.ops.creation import stated_dtype
from shardwise.ops.elementwise.gradients import gradient_of
from shardwise.rules import Signature
from shardwise.rules.rule import RULES
from shardwise.runtime.call import Call
from shardwise.runtime.dispatch import Function, declare
from shardwise.runtime.registry import HANDLERS, implements
from shardwise.runtime.tensor import DistTensor

_LINEAR: dict[np.ufunc, tuple[tuple[int, ...], ...]] = {
    np.add: ((0, 1),),
    np.subtract: ((0, 1),),
    np.multiply: ((0,), (1,)),
    np.divide: ((0,),),
    np.negative: ((0,),),
    np.positive: ((0,),),
    np.conjugate: ((0,),),
}


def elementwise(**fields: Any) -> Callable[..., Signature]:
    """The signature function of an op that broadcasts its inputs. `fields` go to `Signature.elementwise`."""
    return lambda *shapes, **_: Signature.elementwise(shapes, **fields)


def probed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Find an op's dtypes by calling `function` on empty arrays."""

    def dtype(*samples: Any, **attrs: Any) -> Any:
        with np.errstate(all="ignore"):
            result = function(*samples, **attrs)
        return tuple(part.dtype for part in result) if isinstance(result, tuple) else result.dtype

    return dtype


def _has_integers(call: Call) -> bool:
    """NumPy refuses negative powers of integers."""
    return call.output.dtype.kind == "i"


@cache
def ufunc_op(ufunc: np.ufunc) -> Function:
    """The op for an elementwise ufunc. Those of other libraries are declared when they are first met."""
    name = ufunc.__name__
    while name in RULES:
        name += "_"
    gradient, saves = gradient_of(ufunc)
    op = HANDLERS[ufunc] = Function(
        name,
        elementwise(outputs=ufunc.nout, linear=_LINEAR.get(ufunc, ())),
        ufunc,
        gradient=gradient,
        saves=saves,
        dtype=probed(ufunc),
        takes_out=ufunc.nout == 1,
        raises=_has_integers if ufunc is np.power else not _is_total(ufunc),
    )
    return op


def _is_total(ufunc: np.ufunc) -> bool:
    """Whether it is known to refuse no value."""
    name = ufunc.__name__
    home = sys.modules.get("scipy.special") if name in ("erf", "erfc", "ndtr", "expit") else np
    return getattr(home, name, None) is ufunc


for _ufunc in list(vars(np).values()):
    if isinstance(_ufunc, np.ufunc) and _ufunc.signature is None and _ufunc is not np.isnat:
        ufunc_op(_ufunc)

_POWER_SHORTCUTS = {2: ufunc_op(np.square), 0.5: ufunc_op(np.sqrt), -1: ufunc_op(np.reciprocal)}


@implements(np.power)
def _power(x: Any, y: Any) -> DistTensor:
    """The operator `**`. As in NumPy, the common exponents take cheaper ufuncs."""
    if (
        type(y) in (int, float)
        and y in _POWER_SHORTCUTS
        and (x.dtype.kind in "fc" or (type(y), y) == (int, 2))
    ):
        return _POWER_SHORTCUTS[y](x)
    return ufunc_op(np.power)(x, y)


def add_into(total: DistTensor, term: DistTensor) -> DistTensor:
    """`total + term`, for a caller that has no more use for `total`."""
    return ufunc_op(np.add)(total, term, donate=(0,))


@declare(
    "astype", elementwise(linear=((0,),), only_moves=True), dtype=stated_dtype, saves=(),
    gradient=lambda g, *_, dtype: (g,),
)  # fmt: skip
def _astype(x: Array, *, dtype: np.dtype) -> Array:
    return casts.convert(x, dtype)


@implements(np.astype)
def _astype_function(
    x: DistTensor, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
) -> DistTensor:
    if casting != "unsafe":
        require_cast(x.dtype, as_dtype(dtype), casting, "astype")
    result = astype(x, dtype)
    return x.copy() if copy and result is x else result


def require_cast(source: np.dtype, target: np.dtype, casting: Any, name: str) -> None:
    # ml_dtypes gives bfloat16 a kind of its own, but it is a float like the others.
    if not np.can_cast(source, target, casting) and not (
        casting == "same_kind" and is_float(source) and is_float(target)
    ):
        raise DTypeError(
            f"{name}: cannot cast {source} to {target} under the rule {casting!r}; convert it with astype"
        )


def astype(x: DistTensor, dtype: Any) -> DistTensor:
    """`x` as `dtype`; itself if it has it."""
    return x if x.dtype == dtype and dtype is not None else _astype(x, dtype=as_dtype(dtype))


def _add_n_signature(*shapes: Shape) -> Signature:
    if len(set(shapes)) > 1:
        raise ShapeError(f"all terms need one shape, but they have {list(shapes)}")
    return Signature.elementwise(shapes, linear=(tuple(range(len(shapes))),))


_add_n = Function(
    "add_n", _add_n_signature, sum_arrays, gradient=lambda g, _, *terms: [g] * len(terms), saves=()
)


def add_n(terms: Sequence[Any]) -> DistTensor:
    """The sum of tensors of one shape."""
    if not isinstance(terms, list | tuple) or not terms:
        raise ArgumentError("add_n takes a list of one or more tensors, as in sw.add_n([x, y])")
    return _add_n(*terms)
