"""DistTensor's operators and methods, attached in one place."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise.errors import UsageError
from shardwise.layout import as_shape
from shardwise.ops import array_api, backward, protocols
from shardwise.ops.elementwise import reinterpreting
from shardwise.ops.elementwise.in_place import refuse_selection, update
from shardwise.ops.elementwise.ufuncs import ufunc_op
from shardwise.ops.indexing import keys
from shardwise.ops.indexing.flat import Flat
from shardwise.ops.linalg.matmul import matmul
from shardwise.ops.shape import axes, unpacking
from shardwise.ops.views import transposed
from shardwise.runtime import moves, per_rank
from shardwise.runtime.dispatch import bind
from shardwise.runtime.mode import switched
from shardwise.runtime.registry import HANDLERS
from shardwise.runtime.tensor import DistTensor

_ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "lshift": np.left_shift, "rshift": np.right_shift, "divmod": np.divmod,
}  # fmt: skip
_ORDER = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
_LIKE_FUNCTIONS = (
    "all any argmax argmin argpartition argsort astype choose clip cumprod cumsum diagonal dot max mean min "
    "nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var"
)


def _operators(ufunc: np.ufunc) -> tuple[Callable[[Any, Any], Any], ...]:
    op = ufunc_op(ufunc)
    return (
        lambda self, other: bind(op, (self, other)),
        lambda self, other: bind(op, (other, self)),
        lambda self, other: update(ufunc, (self, other), self),
    )


def _comparison(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    op = ufunc_op(ufunc)
    return lambda self, other: NotImplemented if isinstance(other, str | None) else bind(op, (self, other))


def _unary(ufunc: np.ufunc) -> Callable[[Any], Any]:
    op = ufunc_op(ufunc)
    return lambda self: bind(op, (self,))


def _like(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **options: protocols.call_function(self, function, (), (self, *args), options)


def _reshape(self: DistTensor, *shape: Any, **options: Any) -> Any:
    return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)


def _transpose(self: DistTensor, *order: Any) -> DistTensor:
    return transposed(axes.transpose(self, order[0] if len(order) == 1 else order or None), self)


def _flatten(self: DistTensor, order: str = "C") -> Any:
    flat: Any = np.ravel(self, order)  # type: ignore[call-overload]
    flat._view = None
    return flat


def _sort(self: DistTensor, axis: int = -1, **options: Any) -> None:
    self[...] = np.sort(self, axis, **options)


def _partition(self: DistTensor, kth: Any, axis: int = -1, **options: Any) -> None:
    with switched(released_layouts=False):
        self[...] = np.partition(self, kth, axis, **options)


def _resize(self: DistTensor, *shape: Any, refcheck: bool = True) -> None:
    """Unlike `np.resize`, it fills up with zeros."""
    refuse_selection(self, "resize")
    if self.requires_grad:
        raise UsageError("resize would change the shape of a tensor that needs a gradient; use np.resize")
    new = as_shape(shape[0] if len(shape) == 1 else shape or self.shape)
    kept = self.ravel()[: math.prod(new)]
    filled: Any = np.pad(kept, (0, math.prod(new) - kept.size))
    self._become(filled.reshape(new))


def _item(self: DistTensor, *index: Any) -> Any:
    if not index:
        return moves.item(self)
    key = index[0] if len(index) == 1 else index
    return moves.item(self[key] if isinstance(key, tuple) else self.flat[key])


def _conjugate(self: DistTensor) -> Any:
    return np.conjugate(self) if self.dtype.kind == "c" else self.copy()


_METHODS: dict[str, Any] = {
    **{name: _like(getattr(np, name)) for name in _LIKE_FUNCTIONS.split()},
    **{f"__{name}__": _operators(ufunc)[0] for name, ufunc in _ORDER.items()},
    **{f"__{name}__": _unary(ufunc) for name, ufunc in _UNARY.items()},
    **{
        f"__{prefix}{name}__": method
        for name, ufunc in _ARITHMETIC.items()
        for prefix, method in zip(("", "r", "i"), _operators(ufunc), strict=True)
        if (prefix, name) != ("i", "divmod")
    },
    "__pow__": HANDLERS[np.power],
    "__matmul__": matmul,
    "__rmatmul__": lambda self, other: matmul(other, self),
    "__imatmul__": lambda self, other: np.matmul(self, other, out=self),
    "__eq__": _comparison(np.equal),
    "__ne__": _comparison(np.not_equal),
    "__getitem__": keys.getitem,
    "__setitem__": keys.setitem,
    "__iter__": unpacking.rows,
    "__array_ufunc__": protocols.call_ufunc,
    "__array_function__": protocols.call_function,
    "__array_namespace__": array_api.namespace_of,
    "__dlpack__": array_api.dlpack,
    "__dlpack_device__": array_api.dlpack_device,
    "to_device": lambda self, device, /, *, stream=None: moves.to(self, device),
    "T": property(lambda self: transposed(axes.transpose(self), self)),
    "mT": property(lambda self: transposed(axes.matrix_transpose(self), self)),
    "real": property(_like(np.real)),
    "imag": property(_like(np.imag)),
    "flatten": _flatten,
    "reshape": _reshape,
    "transpose": _transpose,
    "sort": _sort,
    "partition": _partition,
    "resize": _resize,
    "compress": lambda self, condition, *args, **options: np.compress(condition, self, *args, **options),
    "put": lambda self, indices, values, mode="raise": np.put(self, indices, values, mode),
    "flat": property(Flat, lambda self, values: Flat(self).__setitem__(slice(None), values)),
    "view": reinterpreting.view,
    "byteswap": reinterpreting.byteswap,
    "tobytes": lambda self, order="C": np.asarray(self).tobytes(order),
    "fill": lambda self, value: keys.setitem(self, ..., value),
    "conj": _conjugate,
    "conjugate": _conjugate,
    "reshard": moves.reshard,
    "to": moves.to,
    "to_local": per_rank.to_local,
    "numpy": moves.whole_value,
    "item": _item,
    "backward": backward.backward,
    "grad": property(backward.gradient_of, backward.set_gradient),
}

for _name, _method in _METHODS.items():
    setattr(DistTensor, _name, _method)
