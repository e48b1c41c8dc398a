"""NumPy's `__array_ufunc__` and `__array_function__`: find the handler, serve `out=`, or fall back."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise.backend.dtypes import is_inexact
from shardwise.errors import DTypeError, ShapeError, UsageError
from shardwise.layout import normalize_axes
from shardwise.ops.elementwise.in_place import refuse_selection, update, write
from shardwise.ops.elementwise.ufuncs import astype, require_cast, ufunc_op
from shardwise.ops.fallback import fall_back, gathered
from shardwise.ops.views import GIVING_VIEWS, with_views
from shardwise.runtime.dispatch import bind
from shardwise.runtime.mode import mode
from shardwise.runtime.operands import as_tensor, lift
from shardwise.runtime.registry import HANDLERS, implements
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import leaves


def call_ufunc(
    _: DistTensor, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any
) -> Any:
    elementwise = method == "__call__" and ufunc.signature is None
    if elementwise and not options:
        if out is None:
            return bind(ufunc_op(ufunc), inputs)
        if len(out) == 1 and isinstance(out[0], DistTensor):
            return update(ufunc, inputs, out[0])

    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    targets = out or (None,) * ufunc.nout
    layouts = [getattr(target, "dist_attr", None) for target in targets]
    casting = options.get("casting", "same_kind")
    if elementwise:
        result = _with_options(ufunc, inputs, targets, **options)
    elif method == "outer" and ufunc.signature is None:
        result = _with_options(ufunc, _crossed(*inputs), targets, **options)
    else:
        key = ufunc if method == "__call__" else (ufunc, method)
        result = _attempt(HANDLERS.get(key), inputs, options)
        if result is NotImplemented:
            result = fall_back(getattr(ufunc, method), name, inputs, options, writes=method == "at")
    if out is None:
        return result
    results = []
    for target, part, layout in zip(targets, result if len(out) > 1 else [result], layouts, strict=True):
        if isinstance(target, DistTensor) and not any(target is operand for operand in inputs):
            refuse_selection(target, f"{name} with out=")
        results.append(_store(target, part, name, casting, layout, broadcasts=elementwise))
    return tuple(results) if len(out) > 1 else results[0]


def _with_options(
    ufunc: np.ufunc,
    inputs: tuple[Any, ...],
    targets: tuple[Any, ...],
    *,
    where: Any = True,
    dtype: Any = None,
    signature: Any = None,
    casting: Any = "same_kind",
    order: Any = "K",
    subok: bool = True,
) -> Any:
    model = next(value for value in (*inputs, where, *targets) if isinstance(value, DistTensor))
    inputs = lift((model, *inputs))[1:]
    if dtype is not None:
        signature = (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout
    kinds = [type(x) if type(x) in (int, float, complex) else np.result_type(x) for x in inputs]
    chosen = {} if signature is None else {"signature": signature}
    try:
        loop = ufunc.resolve_dtypes((*kinds, *(None,) * ufunc.nout), casting=casting, **chosen)
    except TypeError as error:
        raise DTypeError(f"{ufunc.__name__}: {error}") from None
    if signature is None and any(isinstance(x, DistTensor) for x in inputs):
        operands = list(inputs)
    else:
        operands = [
            astype(x, kind) if isinstance(x, DistTensor) else as_tensor(np.asarray(x, kind), model)
            for x, kind in zip(inputs, loop, strict=False)
        ]
    if where is True:
        return ufunc_op(ufunc)(*operands)

    mask = as_tensor(where, model)
    require_cast(mask.dtype, np.dtype(bool), "safe", f"where= of {ufunc.__name__}")
    # Elements that are left out must not raise, warn or spoil a gradient, so harmless ones stand in.
    stand_in = 0 if ufunc is np.arctanh else 1
    result = ufunc_op(ufunc)(
        *(np.where(mask, x, x.dtype.type(stand_in)) if isinstance(x, DistTensor) else x for x in operands)
    )
    parts = []
    for part, target in zip(result if ufunc.nout > 1 else [result], targets, strict=True):
        if target is not None:
            require_cast(part.dtype, target.dtype, casting, ufunc.__name__)
            part = astype(part, target.dtype)
        parts.append(np.where(mask, part, part.dtype.type(0) if target is None else target))
    return tuple(parts) if ufunc.nout > 1 else parts[0]


def _crossed(a: Any, b: Any) -> tuple[Any, Any]:
    a, b = (value if isinstance(value, DistTensor) else np.asanyarray(value) for value in (a, b))
    return a.reshape(a.shape + (1,) * b.ndim), b


def _store(target: Any, result: Any, name: str, casting: Any, layout: Any, broadcasts: bool = False) -> Any:
    if target is None:
        return result
    if not isinstance(target, DistTensor | np.ndarray):
        raise DTypeError(f"{name}: out= takes a DistTensor or a NumPy array, not {type(target).__name__}")
    if not broadcasts and np.shape(result) != target.shape:
        raise ShapeError(f"{name}: the result has shape {np.shape(result)}, but out= has {target.shape}")
    if isinstance(target, DistTensor):
        return write(target, as_tensor(result, target), name, casting, layout)
    if mode.records_grad and result.requires_grad and is_inexact(target.dtype):
        raise UsageError(
            f"{name} writes to a plain array, which would lose the gradient; write `a = a + x` for "
            "`a += x`, or detach the tensor"
        )
    require_cast(result.dtype, target.dtype, casting, name)
    np.copyto(target, gathered([result], f"{name} into a plain array")[0], "unsafe")
    return target


def call_function(
    _: DistTensor, function: Any, types: Any, args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    handler = HANDLERS.get(function)
    if "out" in options or (result := _attempt(handler, args, options)) is NotImplemented:
        result = _call_otherwise(function, handler, args, options)
    if function in GIVING_VIEWS and "out" not in options:
        return with_views(function, args, options, result)
    is_view = type(result) is DistTensor and result._view is not None
    if is_view and not any(result is given for given in (*args, *options.values())):
        # The handler made it by indexing, say, but NumPy's result is a copy.
        result._view = None
    return result


def _call_otherwise(function: Any, handler: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name = function.__name__
    plain_args, plain_options = _essentials(function, args, options)
    target = plain_options.pop("out", None)
    layout = getattr(target, "dist_attr", None)
    if isinstance(target, DistTensor) and not any(target is operand for operand in args):
        refuse_selection(target, f"{name} with out=")
    result = NotImplemented
    retry = "out" in options or (len(plain_args), set(plain_options)) != (len(args), set(options))
    if retry and leaves((plain_args, plain_options), DistTensor):
        result = _attempt(handler, plain_args, plain_options)
    if result is NotImplemented:
        result = fall_back(function, name, plain_args, plain_options)
    return _store(target, result, name, plain_options.get("casting", "same_kind"), layout)


def _attempt(handler: Callable[..., Any] | None, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The handler's result; NotImplemented if there is none, or it lacks one of the parameters."""
    if handler is None:
        return NotImplemented
    try:
        return handler(*args, **options)
    except TypeError:
        try:
            inspect.signature(handler).bind(*args, **options)
        except TypeError:
            return NotImplemented
        raise


def _essentials(
    function: Any, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call with optional arguments by keyword, and without those that repeat NumPy's default."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # Before NumPy 2.4, functions written in C have no signature.
        return args, dict(options)
    listed = list(parameters.values())
    named = dict(options)
    while 1 < len(args) <= len(listed) and not any(p.kind is p.VAR_POSITIONAL for p in listed):
        last = listed[len(args) - 1]
        if last.kind is not last.POSITIONAL_OR_KEYWORD or last.default is last.empty or last.name in named:
            break
        args, named[last.name] = args[:-1], args[-1]

    def is_default(name: str, value: Any) -> bool:
        default = parameters[name].default if name in parameters else inspect.Parameter.empty
        return value is default or (type(value) is type(default) is str and value == default)

    return args, {name: value for name, value in named.items() if not is_default(name, value)}


@implements(np.shape)
def _shape(a: DistTensor) -> tuple[int, ...]:
    return a.shape


@implements(np.ndim)
def _ndim(a: DistTensor) -> int:
    return a.ndim


@implements(np.size)
def _size(a: DistTensor, axis: Any = None) -> int:
    return math.prod(a.shape[index] for index in normalize_axes(axis, a.ndim))


def _of_dtypes(function: Callable[..., Any]) -> Callable[..., Any]:
    def handler(*args: Any, **options: Any) -> Any:
        return function(*(np.empty(0, a.dtype) if isinstance(a, DistTensor) else a for a in args), **options)

    return handler


for _function in (np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj):
    implements(_function)(_of_dtypes(_function))


@implements(np.shares_memory, np.may_share_memory)
def _shares_memory(a: Any, b: Any, max_work: Any = None) -> bool:
    """No tensor sees a write to another."""
    return a is b
