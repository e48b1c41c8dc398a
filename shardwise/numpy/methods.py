"""The operators and methods of the three kinds of value, attached in one place."""

from __future__ import annotations

import importlib
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError, DTypeError
from shardwise.layout import DistAttr
from shardwise.numpy import aliasing, creation, files, indexing, printing
from shardwise.numpy.arrays import Base, Distributed, Scalar, Small, as_laid_out, from_tensor, plain
from shardwise.numpy.dispatch import Operands, call_function, call_ufunc, elementwise_order
from shardwise.numpy.views import Reinterpretation
from shardwise.ops.placement import is_held, world_mesh
from shardwise.runtime.operands import SCALAR_TYPES
from shardwise.runtime.tensor import DistTensor

_ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "lshift": np.left_shift, "rshift": np.right_shift, "matmul": np.matmul,
}  # fmt: skip
_COMPARISONS = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal,
}  # fmt: skip
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
_NUMBERS = SCALAR_TYPES - {type(None)}
_OURS = (Distributed, Scalar)


def _binary(name: str, ufunc: np.ufunc, reflected: bool = False) -> Callable[[Any, Any], Any]:
    of_tensors = getattr(DistTensor, name)

    def method(self: Any, other: Any) -> Any:
        if type(other) in _OURS:
            operands = self._read(), other._read()
        elif type(other) in _NUMBERS:
            operands = self._read(), other
        else:
            return _with_foreign(self, other, name, ufunc, reflected)
        result = of_tensors(*operands)
        for x in (self, other) if ufunc.signature is None else ():
            if type(x) is Distributed and x._view is not None and x._view.is_permuted:
                return from_tensor(result, operands, elementwise_order((self, other)))
        if result._spec.attr.sharded_dims and result._spec.size and result._view is None:
            return Distributed(Base(result))
        return from_tensor(result, operands)

    return method


def _with_foreign(self: Any, other: Any, name: str, ufunc: np.ufunc, reflected: bool) -> Any:
    if type(self) is Scalar and not isinstance(other, np.ndarray | DistTensor):
        operation = getattr(operator, f"__{name[2 + reflected :]}", divmod)
        return operation(other, self._number()) if reflected else operation(self._number(), other)
    if ufunc in (np.equal, np.not_equal) and isinstance(other, str | None):
        return creation.full_like(self, ufunc is np.not_equal, bool)
    # As NumPy does, leave the operation to a sparse matrix, a data frame and the like.
    has_priority = hasattr(other, "__array_ufunc__") or getattr(other, "__array_priority__", 0) > 0
    if has_priority and not reflected and not isinstance(other, np.ndarray | DistTensor):
        return NotImplemented
    return call_ufunc(None, ufunc, "__call__", *((other, self) if reflected else (self, other)))


def _in_place(name: str, ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    of_tensors = getattr(DistTensor, name)

    def method(self: Distributed, other: Any) -> Any:
        if type(other) not in _OURS and type(other) not in _NUMBERS:
            return call_ufunc(None, ufunc, "__call__", self, other, out=(self,))
        self._chain().edit(
            self._written(), lambda x: of_tensors(x, other._read() if type(other) in _OURS else other)
        )
        return self

    return method


def _unary(ufunc: np.ufunc) -> Callable[[Any], Any]:
    return lambda self: call_ufunc(None, ufunc, "__call__", self)


def _like(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **options: call_function(function, (self, *args), options)


def _array_function(_: Any, function: Any, types: Any, args: Any, options: dict[str, Any]) -> Any:
    return call_function(function, args, dict(options))


def _array(self: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    if copy is False:
        raise ArgumentError("a distributed array cannot become a plain one without a copy; use a.numpy()")
    return np.asarray(self._read(), dtype)


def _reshard(self: Any, placements: Any, mesh: Any = None) -> Distributed:
    return as_laid_out(self._read().reshard(placements, mesh))


def _of_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *args, **options: getattr(self._read(), name)(*args, **options)


def _of_whole(name: str) -> Callable[..., Any]:
    """A method that needs the whole array in memory."""
    return lambda self, *args, **options: Operands((self, *args), options).call_on_whole(
        getattr(np.ndarray, name)
    )


def _layout(self: Any) -> DistAttr:
    if type(self) is Small:
        return DistAttr.replicated(world_mesh(), self.ndim)
    return (self._spec() if type(self) is Distributed and self._view else self._read()._spec).attr


def _mesh(self: Any) -> Any:
    return self._base.tensor.mesh if type(self) is Distributed else _layout(self).mesh


_SHARED: dict[str, Any] = {
    "__array_ufunc__": call_ufunc,
    "dist_attr": property(_layout),
    "placements": property(lambda self: _layout(self).placements),
    "mesh": property(_mesh),
    "local": property(lambda self: self._read().local),
    "local_slices": property(lambda self: self._read().local_slices),
    "reshard": _reshard,
    "to": lambda self, device: as_laid_out(self._read().to(device)),
}

_LAZY: dict[str, Any] = {
    **_SHARED,
    **{f"__{name}__": _binary(f"__{name}__", ufunc) for name, ufunc in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"__r{name}__": _binary(f"__r{name}__", ufunc, True) for name, ufunc in _ARITHMETIC.items()},
    **{f"__{name}__": _unary(ufunc) for name, ufunc in _UNARY.items()},
    # The methods that are functions too. Those that differ from their function are replaced below.
    **{
        name: _like(getattr(np, name))
        for name in dir(np.ndarray)
        if not name.startswith("_") and callable(getattr(np.ndarray, name)) and name in np.__all__
    },
    **{name: _of_tensor(name) for name in ("numpy", "tolist", "backward", "__dlpack__", "__dlpack_device__")},
    "__divmod__": lambda self, other: np.divmod(self, other),
    "__rdivmod__": lambda self, other: np.divmod(other, self),
    "__array_function__": _array_function,
    "__array__": _array,
    "__array_priority__": 1.0,
    "__array_namespace__": lambda self, api_version=None: importlib.import_module("shardwise.numpy"),
    "requires_grad": property(
        lambda self: (self._base.tensor if type(self) is Distributed else self._read()).requires_grad
    ),
}


def _packed(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


def _item(self: Distributed, *index: Any) -> Any:
    if not index:
        return self._read().item()
    return (self if isinstance(_packed(index), tuple) else self.flat)[_packed(index)].item()


def _assigning(function: Any) -> Callable[..., None]:
    """The method that does in place what `function` does to a copy."""
    return lambda self, *args, **options: self.__setitem__(..., function(self, *args, **options))


def _view(self: Distributed, dtype: Any = None, type: Any = None) -> Any:
    if dtype is None or getattr(dtype, "__name__", "") == "ndarray" or np.dtype(dtype) == self.dtype:
        return self._through(self._chain())
    if is_held(np.dtype(dtype)):
        return self._through(Reinterpretation(self._chain(), np.dtype(dtype)))
    # This is a copy, to which a write would be lost.
    reinterpreted = _of_whole("view")(self, dtype)
    reinterpreted.flags.writeable = False
    return reinterpreted


def _byteswap(self: Distributed, inplace: bool = False) -> Distributed:
    swapped = self if inplace else self.copy("A")
    swapped[...] = self._read().byteswap()
    return swapped


def _resize(self: Distributed, *shape: Any, refcheck: bool = True) -> None:
    if self.base is not None:
        raise ArgumentError("cannot resize this array: it does not own its data")
    resized = creation.zeros(_packed(shape), self.dtype)
    kept = min(self.size, resized.size)
    resized.reshape(-1)[:kept] = self.ravel("K")[:kept]
    self._base, self._view = as_laid_out(resized._read())._base, None


def _length(self: Distributed) -> int:
    if not self.shape:
        raise DTypeError("len() of unsized object")
    return self.shape[0]


def _as_number(convert: Callable[[Any], Any]) -> Callable[[Distributed], Any]:
    """NumPy takes or refuses an array by its shape. Two elements will do for it to refuse."""
    return lambda self: convert(self.numpy() if self.size < 2 else np.zeros(2, self.dtype))


def _format(self: Distributed, spec: str) -> str:
    return _as_number(lambda value: format(value, spec))(self) if spec else str(self)


class Flags:
    def __init__(self, array: Distributed) -> None:
        self._array, self.owndata, self.aligned = array, array.base is None, True
        self.c_contiguous = self.contiguous = array._chain().is_contiguous("C")
        self.f_contiguous = self.fortran = array._chain().is_contiguous("F")
        self.forc, self.fnc = self.contiguous or self.fortran, self.fortran and not self.contiguous

    @property
    def writeable(self) -> bool:
        return self._array._writeable

    @writeable.setter
    def writeable(self, wanted: bool) -> None:
        owner = self._array.base
        if wanted and not (self._array._chain().writeable and (owner is None or owner._writeable)):
            raise ArgumentError("cannot set WRITEABLE flag to True of this array")
        self._array._writeable = bool(wanted)

    def __getitem__(self, name: str) -> bool:
        short = {"C": "contiguous", "F": "fortran", "W": "writeable", "O": "owndata", "A": "aligned"}
        return getattr(self, short.get(name, name.lower()))

    def __setitem__(self, name: str, value: bool) -> None:
        if name not in ("W", "WRITEABLE"):
            raise KeyError(name)
        self.writeable = value


def _setflags(self: Distributed, write: bool | None = None, align: Any = None, uic: Any = None) -> None:
    if write is not None:
        self.flags.writeable = write


def _part(read: Callable[[Distributed], Any]) -> property:
    return property(read, lambda self, value: read(self).__setitem__(..., value))


_DISTRIBUTED: dict[str, Any] = {
    **_LAZY,
    **{f"__i{name}__": _in_place(f"__i{name}__", ufunc) for name, ufunc in _ARITHMETIC.items()},
    **{f"__{f.__name__}__": _as_number(f) for f in (bool, int, float, complex, operator.index)},
    **{name: _of_whole(name) for name in ("dumps", "getfield")},
    "tobytes": lambda self, order="C": self.ravel(order).numpy().tobytes(),
    "__getitem__": indexing.getitem,
    "__setitem__": indexing.setitem,
    "__iter__": indexing.rows,
    "__len__": _length,
    "__contains__": lambda self, value: bool((self == value).any()),
    "__hash__": None,
    "__str__": lambda self: printing.text(self, np.array_str),
    "__repr__": lambda self: printing.text(self, np.array_repr),
    "__format__": _format,
    "__copy__": lambda self: self.copy("K"),
    "__deepcopy__": lambda self, memo: self.copy("K"),
    "__reduce__": lambda self: np.asarray(self).__reduce__(),
    "T": property(np.transpose),
    "mT": property(np.matrix_transpose),
    "real": _part(aliasing.real),
    "imag": _part(aliasing.imag),
    "flat": property(indexing.Flat, lambda self, value: self.flat.__setitem__(slice(None), value)),
    "flags": property(Flags),
    "device": property(lambda self: self._base.tensor.device),
    "to_device": _SHARED["to"],
    "astype": creation.converted,
    "byteswap": _byteswap,
    "compress": lambda self, condition, *args, **options: np.compress(condition, self, *args, **options),
    "conj": lambda self: np.conjugate(self) if self.dtype.kind == "c" else self,
    "conjugate": lambda self: self.conj(),
    "copy": lambda self, order="C": creation.array(self, order=order),
    "dump": lambda self, file: files.write_once(lambda file, a: a.dump(file), file, self),
    "fill": lambda self, value: self.__setitem__(..., value),
    "flatten": lambda self, order="C": aliasing.ravel(self, order, copy=True),
    "item": _item,
    "partition": _assigning(np.partition),
    "reshape": lambda self, *shape, **options: aliasing.reshape(self, _packed(shape), **options),
    "resize": _resize,
    "setflags": _setflags,
    "sort": _assigning(np.sort),
    "transpose": lambda self, *axes: np.transpose(self, _packed(axes) if axes else None),
    "view": _view,
}


def _tofile(self: Any, fid: Any, *args: Any, **options: Any) -> None:
    files.write_once(lambda file, a: a.tofile(file, *args, **options), fid, self)


def _of_number(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self._number(), *args)


def _scalar_attribute(self: Scalar, name: str) -> Any:
    if name.startswith("_") or not hasattr(self.dtype.type, name):
        raise AttributeError(f"'numpy.{self.dtype.name}' object has no attribute {name!r}")
    return getattr(self._number(), name)


_SCALAR: dict[str, Any] = {
    **_LAZY,
    **{
        f"__{f.__name__}__": _of_number(f)
        for f in (bool, int, float, complex, str, repr, format, hash, round, operator.index)
    },
    **{f"__{f.__name__}__": _of_number(f) for f in (math.floor, math.ceil, math.trunc)},
    **{
        name: property(operator.attrgetter(f"_tensor.{name}"))
        for name in ("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "device")
    },
    "__getattr__": _scalar_attribute,
    "__copy__": lambda self: self,
    "__deepcopy__": lambda self, memo: self,
    "__reduce__": lambda self: self._number().__reduce__(),
    "real": property(np.real),
    "imag": property(np.imag),
    "astype": lambda self, dtype, **options: Operands((self,), {}).call(lambda x: x.astype(dtype, **options)),
    "copy": lambda self, order="C": self,
    "reshape": lambda self, *shape: np.reshape(self, _packed(shape)),
}

_SMALL: dict[str, Any] = {
    **_SHARED,
    # These can meet a distributed array, or give a large one.
    **{name: _like(getattr(np, name)) for name in ("dot", "repeat", "searchsorted", "take")},
    "__getitem__": indexing.getitem_of_small,
    "__repr__": lambda self: repr(plain(self)),
    "__reduce_ex__": lambda self, protocol: plain(self).__reduce_ex__(protocol),
    "numpy": lambda self, everywhere=False: plain(self).copy(),
    "tofile": _tofile,
}

for _kind, _methods in (
    (Distributed, _DISTRIBUTED | {"tofile": _tofile}),
    (Scalar, _SCALAR),
    (Small, _SMALL),
):
    for _name, _method in _methods.items():
        setattr(_kind, _name, _method)
