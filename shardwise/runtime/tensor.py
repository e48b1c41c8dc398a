"""DistTensor: a spec and this rank's block. What its methods compute is declared in `ops`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.backend.dtypes import is_float
from shardwise.comm.world import rank
from shardwise.errors import DTypeError, ShapeError, UsageError
from shardwise.layout import DistAttr, Placement, PlacementsLike, ProcessMesh, Shape, TensorSpec, box_slices
from shardwise.runtime.expressions import LARGE_BYTES, UNNAMED, Instruction, is_unpacking
from shardwise.runtime.mode import mode
from shardwise.runtime.registry import HANDLERS
from shardwise.runtime.tape import Slot


def _method(key: Any) -> Callable[..., Any]:
    def named(self: DistTensor, *args: Any, **options: Any) -> Any:
        return HANDLERS[key](self, *args, **options)

    def numpy_function(self: DistTensor, *args: Any, **options: Any) -> Any:
        return HANDLERS["function"](key, (self, *args), options)

    return named if isinstance(key, str | np.ufunc) else numpy_function


def _operators(ufunc: np.ufunc) -> tuple[Callable[[Any, Any], Any], ...]:
    def forward(self: DistTensor, other: Any) -> Any:
        if self._spec.nbytes < LARGE_BYTES and (
            type(other) is not DistTensor or other._spec.nbytes < LARGE_BYTES
        ):
            return HANDLERS[ufunc](self, other)
        unnamed = sys.getrefcount(self) == UNNAMED, sys.getrefcount(other) == UNNAMED
        return HANDLERS["operator"](ufunc, self, other, unnamed, sys._getframe(1))

    def reflected(self: DistTensor, other: Any) -> Any:
        if self._spec.nbytes < LARGE_BYTES:
            return HANDLERS[ufunc](other, self)
        unnamed = False, sys.getrefcount(self) == UNNAMED
        return HANDLERS["operator"](ufunc, other, self, unnamed, sys._getframe(1))

    def in_place(self: DistTensor, other: Any) -> Any:
        if ufunc.signature is None:
            return HANDLERS["in place"](ufunc, self, other)
        return HANDLERS["ufunc"](ufunc, "__call__", self, other, out=(self,))

    return forward, reflected, in_place


class DistTensor:
    """An array spread over a mesh. Make one with `shard_tensor`, `from_local`, `zeros` and the like."""

    __slots__ = ("__weakref__", "_block", "_is_selection", "_reader", "_slot", "_spec")

    def __init__(self, block: Any, spec: TensorSpec) -> None:
        self._block = block
        self._spec = spec
        self._slot: Slot | None = None
        # True for the result of indexing, where NumPy users would expect a write to reach the original.
        self._is_selection = False
        # For a large result inside an expression, the operator that it was made for.
        self._reader: Instruction | None = None

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    @property
    def size(self) -> int:
        return self._spec.size

    @property
    def dtype(self) -> np.dtype:
        return self._spec.dtype

    @property
    def itemsize(self) -> int:
        return self._spec.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    @property
    def device(self) -> str:
        return self._spec.device

    @property
    def mesh(self) -> ProcessMesh:
        return self._spec.attr.mesh

    @property
    def dist_attr(self) -> DistAttr:
        return self._spec.attr

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self._spec.attr.placements

    @property
    def local(self) -> Array | None:
        """This rank's block, read-only; None on a rank outside the mesh."""
        require_values("x.local")
        if self._block is None:
            return None
        view = self._block.view()
        if isinstance(view, np.ndarray):
            view.flags.writeable = False
        return view

    @property
    def local_slices(self) -> tuple[slice, ...] | None:
        """Where this rank's block lies in the whole; None on a rank outside the mesh."""
        return box_slices(self._spec.box(rank())) if rank() in self.mesh else None

    @contextmanager
    def edit_local(self) -> Iterator[Array | None]:
        """Write to this rank's block. Replicas must all make the same change."""
        require_values("x.edit_local()")
        if self._slot is not None and self._slot.node is not None:
            raise UsageError("backward could not see this edit; edit x.detach(), or use x[...] = value")
        blocks = [self._block]
        if blocks[0] is not None and not buffers.is_exclusive(blocks, 0, other_owners=1):
            self._block = buffers.copy(self._block)
        view = None if self._block is None else self._block.view()
        is_plain = type(self) is DistTensor and view is not None
        if is_plain:
            self.__class__ = _Edited
        try:
            yield view
        finally:
            if is_plain:
                self.__class__ = DistTensor
            if isinstance(view, np.ndarray):
                view.flags.writeable = False

    @property
    def requires_grad(self) -> bool:
        return self._slot is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.requires_grad:
            return
        if self._slot is not None and self._slot.node is not None:
            raise UsageError("this tensor was computed from others that need gradients; use x.detach()")
        if wanted and not is_float(self.dtype):
            raise DTypeError(f"only real floating-point tensors have gradients, not {self.dtype}")
        self._slot = Slot(self._spec) if wanted else None

    @property
    def grad(self) -> Any:
        """What `backward` has accumulated for this leaf, or None."""
        return None if self._slot is None else self._slot.grad

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if gradient is not None:
            if self._slot is None or self._slot.node is not None:
                raise UsageError("only a tensor made with requires_grad=True keeps a gradient")
            if np.shape(gradient) != self.shape:
                raise ShapeError(f"a gradient of shape {np.shape(gradient)} does not fit shape {self.shape}")
            gradient = HANDLERS["as_gradient"](gradient, self)
        if self._slot is not None:
            self._slot.grad = gradient

    def detach(self) -> DistTensor:
        """The same value, cut off from `backward`."""
        return DistTensor(self._block, self._spec)

    def copy(self, order: str = "C") -> DistTensor:
        """An independent tensor. Memory is copied when one of the two is first written to."""
        return self.reshard(self._spec.attr)

    def _become(self, other: DistTensor) -> None:
        """Take another tensor's value and layout, and its history if one was recorded."""
        self._block = other._block
        if other._spec.attr is not self._spec.attr or self._spec.gathered is None:
            self._spec = other._spec
        if other._slot is not None:
            self._slot = other._slot

    def reshard(self, placements: PlacementsLike, mesh: ProcessMesh | None = None) -> DistTensor:
        """The same value in another layout, or on another mesh."""
        return HANDLERS["reshard"](self, placements, mesh)

    def numpy(self, *, everywhere: bool = False) -> np.ndarray:
        """The whole value, on every rank of the mesh or, with `everywhere`, of the world. Collective."""
        return HANDLERS["numpy"](self, everywhere)

    def item(self) -> Any:
        if self._spec.size != 1:
            raise ShapeError(
                f"only a tensor of one element is a Python scalar, but the shape is {self.shape}"
            )
        return HANDLERS["whole"](self, False).item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def reshape(self, *shape: Any, **options: Any) -> DistTensor:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)  # type: ignore[return-value]

    def transpose(self, *axes: Any) -> DistTensor:
        return HANDLERS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def sort(self, axis: int = -1, **options: Any) -> None:
        self[...] = np.sort(self, axis, **options)

    def conj(self) -> DistTensor:
        return HANDLERS[np.conjugate](self) if self.dtype.kind == "c" else self.copy()

    def fill(self, value: Any) -> None:
        self[...] = value

    T = property(_method(np.transpose))
    mT = property(_method(np.matrix_transpose))
    real, imag = property(_method(np.real)), property(_method(np.imag))
    backward, to, astype = _method("backward"), _method("to"), _method(np.astype)
    sum, mean, prod = _method(np.sum), _method(np.mean), _method(np.prod)
    max, min, any, all = _method(np.max), _method(np.min), _method(np.any), _method(np.all)
    argmax, argmin, var, std = _method(np.argmax), _method(np.argmin), _method(np.var), _method(np.std)
    cumsum, cumprod, argsort = _method(np.cumsum), _method(np.cumprod), _method(np.argsort)
    squeeze, swapaxes = _method(np.squeeze), _method(np.swapaxes)
    ravel = flatten = _method(np.ravel)
    conjugate = conj
    clip, round, dot = _method(np.clip), _method(np.round), _method(np.dot)
    take, nonzero, repeat = _method(np.take), _method(np.nonzero), _method(np.repeat)
    diagonal, trace = _method(np.diagonal), _method(np.trace)
    __getitem__, __setitem__ = _method("getitem"), _method("setitem")

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __divmod__, __rdivmod__ = _operators(np.divmod)[:2]
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __lt__, __le__ = _operators(np.less)[0], _operators(np.less_equal)[0]
    __gt__, __ge__ = _operators(np.greater)[0], _operators(np.greater_equal)[0]
    __neg__, __pos__ = _method(np.negative), _method(np.positive)
    __abs__, __invert__ = _method(np.absolute), _method(np.invert)
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, str | None) else HANDLERS[np.equal](self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, str | None) else HANDLERS[np.not_equal](self, other)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if self._spec.nbytes < LARGE_BYTES:
            return HANDLERS["ufunc"](ufunc, method, *inputs, **options)
        if ufunc is np.multiply and method == "__call__" and not options:
            # This is how `a * x` arrives for one of NumPy's own numbers.
            return HANDLERS["operator"](ufunc, *inputs, (False, False), sys._getframe(1))
        return HANDLERS["mark"](HANDLERS["ufunc"](ufunc, method, *inputs, **options), sys._getframe(1))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        result = HANDLERS["function"](function, args, options)
        if isinstance(result, DistTensor) and result._spec.nbytes >= LARGE_BYTES:
            return HANDLERS["mark"](result, sys._getframe(1))
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ShapeError(
                f"the truth of a tensor of shape {self.shape} is ambiguous; use .any() or .all()"
            )
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise DTypeError(f"only a 0-D integer tensor is an index, not {self._spec}")
        return self.item()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a 0-D tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[DistTensor]:
        if is_unpacking(sys._getframe(1), len(self)):
            return iter(HANDLERS[np.unstack](self))
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __copy__(self) -> DistTensor:
        twin = self.detach()
        twin.requires_grad = self._slot is not None and self._slot.node is None
        return twin

    def __deepcopy__(self, memo: Any) -> DistTensor:
        return self.__copy__()

    def __reduce__(self) -> Any:
        raise DTypeError("pickling a DistTensor would keep one rank's block only; use sw.save or x.numpy()")

    def __repr__(self) -> str:
        device = "" if self.device == "cpu" else f", device={self.device!r}"
        grad = ", requires_grad=True" if self.requires_grad else ""
        return (
            f"DistTensor(shape={self.shape}, dtype={self.dtype.name}, placements={list(self.placements)}, "
            f"mesh={self.mesh}{device}{grad})"
        )


STORED_BLOCK: Any = vars(DistTensor)["_block"]
"""For subclasses that hide the slot. If they add none, a tensor can change its class between them."""


class _Edited(DistTensor):
    """Inside `edit_local`. An op reads a copy, so that its result does not see the rest of the edit."""

    __slots__ = ()
    _block = property(lambda self: buffers.copy(STORED_BLOCK.__get__(self)), STORED_BLOCK.__set__)


def require_values(what: str) -> None:
    if mode.tracer is not None:
        raise UsageError(
            f"{what} needs a tensor's value, which is not known while a function is traced; "
            "return the tensor and read it outside, or choose between values with np.where"
        )
