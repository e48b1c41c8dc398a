"""NumPy functions without a rule: every rank gets the whole inputs and runs NumPy's own code."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwise.backend.devices import to_device
from shardwise.backend.dtypes import bfloat16, is_inexact
from shardwise.comm.log import user_frame
from shardwise.comm.plan import reshard_cost
from shardwise.comm.world import init_mesh, world_size
from shardwise.errors import ArgumentError, FallbackWarning, UsageError
from shardwise.layout import DistAttr
from shardwise.ops.elementwise.in_place import check_writable, refuse_selection, write
from shardwise.rules.rule import common_mesh
from shardwise.runtime.mode import mode, require_values
from shardwise.runtime.moves import moved
from shardwise.runtime.operands import replicated
from shardwise.runtime.storage import block_of
from shardwise.runtime.tape import Slot, TapeEntry
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import leaves, mapped

# All other functions get read-only arrays, so that no write can be lost.
_CHANGE_FIRST_ARGUMENT = {np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
_WRITE_FILES = {np.save, np.savetxt, np.savez, np.savez_compressed}

_limit: float = 256 * 1024**2
_warned: set[str] = set()


def set_fallback_limit(nbytes: float) -> float:
    """Set how many bytes a function without a rule may gather on each rank. Returns the old limit."""
    global _limit
    if not isinstance(nbytes, int | float | np.integer | np.floating) or not nbytes >= 0:
        raise ArgumentError(f"the fallback limit is a number of bytes, 0 or more, not {nbytes!r}")
    previous, _limit = _limit, nbytes
    return previous


def fall_back(
    function: Callable[..., Any],
    name: str,
    args: Sequence[Any],
    options: dict[str, Any],
    writes: bool = False,
) -> Any:
    """Call `function` on whole arrays, and return its arrays as replicated tensors.

    `writes` says that it changes its first argument.
    """
    if function in _WRITE_FILES:
        raise UsageError(
            f"{name} would have every rank write the same file; use sw.save_npy or sw.save, "
            "or take x.numpy() and write it on one rank"
        )
    tensors = leaves((args, options), DistTensor)
    if not tensors:
        return function(*args, **options)
    first = args[0] if args else next(iter(options.values()))
    target = first if writes or function in _CHANGE_FIRST_ARGUMENT else None
    if isinstance(target, DistTensor):
        refuse_selection(target, name)
        check_writable(target)

    arrays = dict(zip(map(id, tensors), gathered(tensors, name), strict=True))
    if isinstance(target, DistTensor):
        arrays[id(target)] = arrays[id(target)].copy()
    plain_args, plain_options = mapped(lambda value: arrays[id(value)], (args, options), DistTensor)
    result = function(*plain_args, **plain_options)

    def as_tensor(array: Any) -> Any:
        if array.dtype.kind not in "biufc" and array.dtype != bfloat16:
            return array
        return _without_gradient(replicated(array, tensors[0].mesh, tensors[0].device), tensors, name)

    if isinstance(target, DistTensor):
        write(target, as_tensor(arrays[id(target)]), name)
    return mapped(as_tensor, result, np.ndarray | np.generic)


def allow_gather(name: str, nbytes: int) -> None:
    """Warn, once for each name, that every rank is about to hold `nbytes` of input; raise above the limit."""
    news = f"{name} has no distributed rule for this call, so every rank gathers all {nbytes:,} bytes"
    if nbytes > _limit:
        raise UsageError(
            f"{news}, over the limit of {_limit:,.0f}; write it with supported functions, add an op with "
            "sw.define_op, or raise the limit with sw.set_fallback_limit"
        )
    warn_once(name, news)


def warn_once(name: str, news: str) -> None:
    if name not in _warned:
        frame = user_frame()
        warnings.warn_explicit(news, FallbackWarning, frame.f_code.co_filename, frame.f_lineno)
        _warned.add(name)


def _whole_layouts(tensors: Sequence[DistTensor], name: str) -> tuple[list[DistAttr], int | None]:
    """Each tensor whole on every rank; and the bytes of those that grow by it, or None if none does."""
    mesh = common_mesh(name, [tensor._spec for tensor in tensors])
    everyone = mesh if mesh.size() == world_size() or mesh.is_own else init_mesh()
    growing = [tensor.nbytes for tensor in tensors if tensor.dist_attr.sharded_dims or everyone is not mesh]
    layouts = [DistAttr.replicated(everyone, tensor.ndim) for tensor in tensors]
    return layouts, sum(growing) if growing else None


def _is_forbidden(tensors: Sequence[DistTensor], layouts: Sequence[DistAttr]) -> bool:
    return not mode.implicit_comm and any(map(reshard_cost, [tensor._spec for tensor in tensors], layouts))


def can_fall_back(tensors: Sequence[DistTensor], name: str) -> bool:
    """Whether the fallback would take these inputs, and not raise."""
    layouts, nbytes = _whole_layouts(tensors, name)
    return not _is_forbidden(tensors, layouts) and (nbytes or 0) <= _limit


def gathered(tensors: Sequence[DistTensor], name: str) -> list[np.ndarray]:
    """The whole values, read-only. Ranks outside the mesh get them too, or they could not know the shapes."""
    require_values(f"{name}, which has no distributed rule,")
    layouts, nbytes = _whole_layouts(tensors, name)
    if _is_forbidden(tensors, layouts):
        raise UsageError(
            f"{name} has no distributed rule, so it would communicate under no_implicit_comm(); "
            "reshard its inputs to Replicate() first"
        )
    if nbytes is not None:
        allow_gather(name, nbytes)
    arrays = []
    for tensor, layout in zip(tensors, layouts, strict=True):
        arrays.append(to_device(block_of(moved(tensor.detach(), layout, name)), "cpu").view())
        arrays[-1].flags.writeable = False
    return arrays


def _without_gradient(result: DistTensor, inputs: Sequence[DistTensor], name: str) -> DistTensor:
    """If the result depends on a tensor that needs a gradient, `backward` must fail and not skip it."""

    def refuse(_: Any) -> None:
        raise UsageError(f"{name} has no gradient; detach its inputs, or add an op with sw.define_op")

    if mode.records_grad and is_inexact(result.dtype) and any(tensor.requires_grad for tensor in inputs):
        entry = TapeEntry(name, refuse, [tensor._slot for tensor in inputs], (result._spec,))
        result._slot = Slot(result._spec, entry)
    return result
