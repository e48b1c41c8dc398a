"""Calling a NumPy function on our arrays: on tensors if there are any, and otherwise as NumPy would."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from shardwise.comm.settings import settings
from shardwise.errors import DTypeError
from shardwise.numpy.arrays import Distributed, Scalar, Small, can_read, edit, from_numpy, from_tensor, plain
from shardwise.numpy.views import Order, common_order, is_permuted
from shardwise.ops.elementwise.ufuncs import require_cast
from shardwise.ops.fallback import allow_gather, gathered
from shardwise.ops.placement import is_held, is_large, split_layout, world_mesh
from shardwise.ops.shape.axes import check_broadcast
from shardwise.runtime.distribute import shard_tensor
from shardwise.runtime.mode import switched
from shardwise.runtime.operands import SCALAR_TYPES
from shardwise.runtime.registry import HANDLERS
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import leaves, mapped

OVERRIDES: dict[Any, Callable[..., Any]] = {}
"""By NumPy function, what runs in its place. One that returns NotImplemented leaves the call to the rest."""

LAZY = frozenset({Distributed, Scalar, DistTensor})
_NUMBERS_AND_TEXT = SCALAR_TYPES | {str}
_WRITE_FIRST_ARGUMENT = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
_CHOOSING = {np.where, np.select}
_KEEP_ORDER = {np.around, np.round, np.clip, np.where, np.nan_to_num, np.isclose, np.angle, np.sort}
_PLAIN_OPTIONS = SCALAR_TYPES | {tuple}
_view: Any = np.ndarray.view
_LARGEST_ITEM = np.dtype(np.clongdouble).itemsize


def overrides(*functions: Any) -> Callable[[Any], Any]:
    def register(override: Any) -> Any:
        OVERRIDES.update(dict.fromkeys(functions, override))
        return override

    return register


def holds_tensors(value: Any) -> bool:
    if type(value) not in (list, tuple):
        return type(value) in LAZY
    kinds = set(map(type, value))
    return not LAZY.isdisjoint(kinds) or (
        not kinds.isdisjoint((list, tuple)) and any(map(holds_tensors, value))
    )


class Operands:
    """A call's arguments, with tensors and plain arrays in the place of ours."""

    def __init__(self, args: Any, options: dict[str, Any], known: dict[int, Any] | None = None) -> None:
        self.tensors: list[DistTensor] = []
        self.arrays: list[tuple[np.ndarray, Any]] = []
        """Each plain array, and what the caller passed for it."""
        self._known = dict(known or ())
        self.args = [self._unwrapped(value) for value in args]
        self.options = {name: self._unwrapped(value) for name, value in options.items()}

    def _unwrapped(self, value: Any) -> Any:
        kind = type(value)
        if kind is list or kind is tuple:
            return (
                value if _NUMBERS_AND_TEXT.issuperset(map(type, value)) else kind(map(self._unwrapped, value))
            )
        if kind in LAZY or id(value) in self._known:
            if id(value) not in self._known:
                self._known[id(value)] = value if kind is DistTensor else value._read()
            self.tensors.append(self._known[id(value)])
            return self.tensors[-1]
        if isinstance(value, np.ndarray):
            self.arrays.append((plain(value) if kind is Small else value, value))
            return self.arrays[-1][0]
        return value

    def call(self, function: Callable[..., Any], order: Order | None = None) -> Any:
        if not self.tensors:
            return self._from_numpy(function(*self.args, **self.options))
        if not self._fit_tensors():
            return self.call_on_whole(function)
        with switched(released_layouts=False):
            result = function(*self.args, **self.options)

        def wrapped(part: Any) -> Any:
            return from_tensor(part, self.tensors, order) if type(part) is DistTensor else from_numpy(part)

        return mapped(wrapped, result, DistTensor | np.ndarray)

    def _fit_tensors(self) -> bool:
        dtypes = [array.dtype for array, _ in self.arrays]
        dtypes += [value.dtype for value in self.args if isinstance(value, np.generic)]
        if self.options.get("dtype") is not None:
            dtypes.append(np.dtype(self.options["dtype"]))
        # A tensor would lose a subclass's mask or unit.
        are_plain = all(type(array) in (np.ndarray, np.memmap) for array, _ in self.arrays)
        return are_plain and all(is_held(dtype.newbyteorder("=")) for dtype in dtypes)

    def whole(self, name: str) -> tuple[list[Any], dict[str, Any]]:
        """The arguments with plain arrays for tensors. Gathering a large one warns."""

        def whole(tensor: DistTensor) -> Any:
            if is_large(tensor.shape, tensor.dtype):
                return gathered([tensor], name)[0].copy()
            return tensor.numpy() if tensor.ndim else tensor.numpy()[()]

        given = self.args, self.options
        return mapped(whole, given, DistTensor) if self.tensors else given

    def call_on_whole(self, function: Callable[..., Any]) -> Any:
        args, options = self.whole(function.__name__)
        return self._from_numpy(function(*args, **options))

    def _from_numpy(self, result: Any) -> Any:
        if type(result) is not np.ndarray:
            if isinstance(result, list | tuple) and np.ndarray in map(type, result):
                return getattr(result, "_make", type(result))(map(self._from_numpy, result))
            return result
        for array, given in self.arrays:
            if result is array:
                return given
        if result.base is None and result.nbytes < settings.distribute_from:
            # A copy owns its memory, as `.base` and `resize` show.
            return result.view(Small).copy("K")
        is_view = result.base is not None and any(np.may_share_memory(result, a) for a, _ in self.arrays)
        return result.view(Small) if is_view else from_numpy(result)


def elementwise_order(operands: Sequence[Any]) -> Order | None:
    """The result's order in memory, unless it is C's. It decides which reshapes of the result are views."""
    arrays = [x for x in operands if type(x) is Distributed or isinstance(x, np.ndarray)]
    for x in arrays:
        if (x._view and x._view.is_permuted) if type(x) is Distributed else x.ndim > 1 and is_permuted(x):
            np.broadcast_shapes(*[array.shape for array in arrays])
            return common_order(arrays)
    return None


@cache
def _parameters(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Before NumPy 2.4, functions written in C have no signature.
        return ["a", "b", "out"] if function is np.dot else []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def call_function(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    names = _parameters(function)
    if not args and names and names[0] in options:
        args = (options.pop(names[0]),)
    if function in OVERRIDES and (result := OVERRIDES[function](*args, **options)) is not NotImplemented:
        return result
    if not holds_tensors((*args, *options.values())):
        return Operands(args, options).call(function)

    if names and names[0] in ("a", "x", "m") and type(args[0]) in (list, tuple) and holds_tensors(args[0]):
        # Where one array is expected, NumPy would gather each of a list.
        args = (OVERRIDES[np.array](args[0]), *args[1:])
    if "out" in names[: len(args)]:
        place = names.index("out")
        args, options = args[:place], {**dict(zip(names[place:], args[place:], strict=False)), **options}
    if function in _WRITE_FIRST_ARGUMENT:
        return call_writing(function, [args[0]], args, options)
    if options.get("out") is not None:
        call_writing(function, [options["out"]], args, options)
        return options["out"]
    operands = Operands(args, options)
    is_small = all(
        can_read(tensor) and not is_large(tensor.shape, tensor.dtype) for tensor in operands.tensors
    )
    # Only functions of this type know NumPy's protocol.
    if function not in HANDLERS and (is_small or type(function) is not type(np.sum)):
        return operands.call_on_whole(function)
    if function in _CHOOSING and leaves(args[1:3], str | bytes):
        return operands.call_on_whole(function)
    return operands.call(function, elementwise_order(args) if function in _KEEP_ORDER else None)


def call_writing(
    function: Any, targets: Sequence[Any], args: Sequence[Any], options: dict[str, Any], known: Any = ()
) -> Any:
    """For a call that changes `targets`, which are among its arguments."""
    if not targets:
        operands = Operands(args, options, known)
        return function(*operands.args, **operands.options)
    target = targets[0]
    if type(target) is not Distributed and not isinstance(target, np.ndarray | DistTensor):
        raise DTypeError(f"{function.__name__} writes to an array, not to a {type(target).__name__}")
    if isinstance(target, np.ndarray) and (
        type(target) not in (Small, np.ndarray, np.memmap) or not is_held(target.dtype)
    ):
        return Operands(args, options).call_on_whole(function)
    if type(target) is np.ndarray and is_large(target.shape, target.dtype):
        allow_gather(f"{function.__name__} into a plain array", target.nbytes)

    def change(tensor: DistTensor) -> Any:
        return call_writing(function, targets[1:], args, options, {**dict(known), id(target): tensor})

    mesh = next((x.mesh for x in (*args, *options.values()) if type(x) in LAZY), None)
    return edit(target, change, mesh)


def call_ufunc(_: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    if (result := _call_on_few(ufunc, method, inputs, options)) is not None:
        return result

    function = ufunc if method == "__call__" else getattr(ufunc, method)
    elementwise = method == "__call__" and ufunc.signature is None
    out = options.get("out", ())
    targets = [inputs[0]] if method == "at" else [target for target in out if target is not None]
    if not holds_tensors((*inputs, *options.values())):
        first = None if targets else _split_first(ufunc, method, inputs)
        return Operands(inputs if first is None else (first, *inputs[1:]), options).call(
            function, elementwise_order(inputs) if elementwise and first is not None else None
        )
    if not targets:
        return Operands(inputs, options).call(function, elementwise_order(inputs) if elementwise else None)

    target = targets[0]
    is_view = type(target) is Distributed and target._view is not None
    if elementwise and is_view and len(out) == len(options) == 1 and not any(x is target for x in inputs):
        # What the view holds now need not be fetched.
        value = ufunc(*Operands(inputs, {}).args)
        require_cast(value.dtype, target.dtype, "same_kind", ufunc.__name__)
        check_broadcast(value.shape, target.shape)
        target._chain().write(target._written(), value)
        return target
    results = call_writing(function, targets, inputs, options)
    if len(out) < 2:
        return target if out else None
    return tuple(from_tensor(new) if old is None else old for old, new in zip(out, results, strict=True))


def _call_on_few(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """A short way for the most common calls, whose result is sure to be small. None for the others."""
    operands, size, shape = [], 1, None
    for x in inputs:
        if type(x) is Small:
            x = _view(x, np.ndarray)
            if x.shape != shape or ufunc.signature:
                size, shape = size * x.size, x.shape
        elif type(x) not in SCALAR_TYPES:
            return None
        operands.append(x)
    if size * _LARGEST_ITEM >= settings.distribute_from or ufunc.nout > 1:
        return None
    if method == "__call__" and not options:
        result = ufunc(*operands)
    elif method == "__call__" and len(options) == 1 and options.get("out", (None,))[0] is inputs[0]:
        ufunc(*operands, out=operands[0])
        return inputs[0]
    elif (
        method == "reduce" and _PLAIN_OPTIONS.issuperset(map(type, options.values())) and "out" not in options
    ):
        result = ufunc.reduce(*operands, **options)
    else:
        return None
    return _view(result, Small) if type(result) is np.ndarray else result


def _split_first(ufunc: np.ufunc, method: str, inputs: Sequence[Any]) -> DistTensor | None:
    """Where whole operands would give a large result, the first of them split so that the result is."""
    if method not in ("__call__", "outer") or not all(
        type(x) in SCALAR_TYPES or (type(x) in (Small, np.ndarray) and is_held(x.dtype)) for x in inputs
    ):
        return None
    shapes, dtype = [np.shape(x) for x in inputs], np.result_type(*inputs)
    if ufunc is np.matmul:
        return split_factor(inputs[0], product_size(*shapes), dtype)
    if method == "outer":
        return split_factor(inputs[0], math.prod(shapes[0] + shapes[1]), dtype)
    if ufunc.signature or not shapes[0] or not is_large(shape := np.broadcast_shapes(*shapes), dtype):
        return None
    return shard_tensor(np.broadcast_to(plain(inputs[0]), shape), world_mesh(), split_layout(shape))


def product_size(a: Sequence[int], b: Sequence[int]) -> int:
    """Of a matrix product, at least."""
    return math.prod(a[:-1]) * b[-1] if len(a) > 1 and len(b) > 1 else 0


def split_factor(x: Any, size: int, dtype: np.dtype) -> DistTensor | None:
    """`x` split by rows, if it is to give a result of this size and that is large."""
    if not np.ndim(x) or not is_large((size,), dtype):
        return None
    return shard_tensor(np.asarray(x), world_mesh(), split_layout(np.shape(x), axis=0))
