"""An optimizer's whole update in one pass over the parameter and its state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardwise.backend.buffers import contiguous
from shardwise.backend.devices import Array
from shardwise.kernels.cuda.launch import fits, over_elements

_RULES = {"sgd": "Sgd", "adamw": "AdamW"}


def update(
    param: Array,
    grad: Array,
    numbers: Array,
    remainder: Array | None,
    *state: Array,
    rule: Callable[..., None],
) -> Any:
    changed = [array for array in (param, remainder, *state) if array is not None]
    if (
        rule.__name__ not in _RULES
        or not fits(param, grad, numbers)
        or not all(array.flags.c_contiguous for array in changed)
    ):
        return NotImplemented
    first, second = (*state, None, None)[:2]
    arguments = param, contiguous(grad), contiguous(numbers), remainder, first, second
    over_elements(
        "optimizer.update", (_RULES[rule.__name__], param.dtype, grad.dtype), *arguments, size=param.size
    )
    return None
