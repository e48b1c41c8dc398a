"""Functions that took the fallback in the first release keep the replicated results that it gave.

Programs may read `.local` of such a result. Where the fallback would have raised, no program depends on it,
and the result stays as the rule leaves it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from shardwise.layout import DistAttr
from shardwise.ops.fallback import can_fall_back, warn_once
from shardwise.runtime.mode import mode, switched
from shardwise.runtime.moves import moved
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import leaves, mapped

F = TypeVar("F", bound=Callable[..., Any])


def once_fell_back(handler: F, name: str | None = None) -> F:
    """Decorates the handler of a function that had no rule. `name` is NumPy's, if it is not the handler's."""
    label = name or handler.__name__.strip("_")

    @functools.wraps(handler)
    def keeping_layouts(*args: Any, **options: Any) -> Any:
        return as_released(label, (args, options), lambda: handler(*args, **options))

    return cast(F, keeping_layouts)


def as_released(name: str, inputs: Any, compute: Callable[[], Any]) -> Any:
    """`compute()`, for a call that took the fallback with the tensors in the tree `inputs`."""
    if not mode.released_layouts:
        return compute()
    tensors = leaves(inputs, DistTensor)
    worked = bool(tensors) and can_fall_back(tensors, name)
    # The functions that the handler is made of leave their results as they are.
    with switched(released_layouts=False):
        result = compute()
    if not worked:
        return result
    if nbytes := sum(part.nbytes for part in leaves(result, DistTensor) if part.dist_attr.sharded_dims):
        warn_once(
            name,
            f"{name} gives a replicated result, so every rank gathers all {nbytes:,} bytes of it; "
            "after sw.set_fallback_limit(0) the result stays split",
        )
    return mapped(
        lambda part: moved(part, DistAttr.replicated(part.mesh, part.ndim), name), result, DistTensor
    )
