"""Optimizer arithmetic. The updates change the parameter and its state in place.

`numbers` is a small array beside the blocks, in their dtype, so that a device never waits for the host.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.kernels.reference.grouping import picked, put_rows
from shardwise.kernels.registry import accelerated
from shardwise.layout import box_slices, parts

# So many elements of each table stay in a processor's cache between being picked and being put back.
_UPDATED_AT_ONCE = 2**16


@accelerated
def sgd(param: Array, grad: Array, numbers: Array, velocity: Array | None = None) -> None:
    lr, weight_decay, momentum, gradient_share, velocity_share = numbers
    direction = grad + weight_decay * param
    if velocity is not None:
        velocity *= momentum
        velocity += direction
        direction = gradient_share * direction + velocity_share * velocity
    param -= lr * direction


@accelerated
def adamw(param: Array, grad: Array, numbers: Array, mean: Array, square: Array) -> None:
    decay, mean_rate, square_rate, step_size, root_scale, eps = numbers
    mean += mean_rate * (grad - mean)
    square += square_rate * (grad * grad - square)
    param *= decay
    param -= step_size * mean / (array_module(param).sqrt(square) * root_scale + eps)


@accelerated
def sum_of_squares(x: Array) -> Array:
    """As a 0-D float64 array, in which no square of a float32 overflows."""
    xp = array_module(x)
    return xp.asarray(xp.square(x, dtype=np.float64).sum())


@accelerated
def update(
    param: Array,
    grad: Array,
    numbers: Array,
    remainder: Array | None,
    *state: Array,
    rule: Callable[..., None],
) -> None:
    """Apply `rule`. With `remainder`, the parameter is a 16-bit float, and that is what its rounding lost."""
    grad = buffers.contiguous(grad, numbers.dtype)
    if remainder is None:
        rule(param, grad, numbers, *state)
        return
    remainder += param
    rule(remainder, grad, numbers, *state)
    param[...] = remainder
    remainder -= param


def update_rows(
    param: Array,
    grad: Array,
    numbers: Array,
    *state: Array | None,
    rule: Callable[..., None],
    ids: Array,
    first: int,
) -> None:
    """`update` for the rows `ids`, which do not repeat and lie in a block that starts at row `first`."""
    tables = (param, *state)
    count = -(-grad.size // _UPDATED_AT_ONCE) if isinstance(param, np.ndarray) else 1
    for some in box_slices(parts(len(ids), count)):
        local = ids[some] - first
        chosen = [None if table is None else picked(table, (local,)) for table in tables]
        update(chosen[0], grad[some], numbers, *chosen[1:], rule=rule)
        for table, rows in zip(tables, chosen, strict=True):
            if table is not None:
                put_rows(table, local, rows)
