"""Second differences in one pass, rounded exactly as two passes would round them."""

from __future__ import annotations

import math
from typing import Any

from shardwise.comm.devices import Array
from shardwise.runtime.kernels.cpu.jit import compiled
from shardwise.runtime.kernels.cpu.operands import matrix


@compiled
def _second(out: Array, x: Array, stride: int) -> None:
    for row in range(len(out)):
        result, low, middle, high = out[row], x[row], x[row, stride:], x[row, 2 * stride :]
        for at in range(len(result)):
            result[at] = (high[at] - middle[at]) - (middle[at] - low[at])


def difference(x: Array, out: Array, *, n: int, axis: int) -> Any:
    if n != 2 or x.dtype.char not in "fd":
        return NotImplemented
    # `out` is a stretch along `axis` of a C-ordered array, so this is a view.
    rows = out.reshape(math.prod(out.shape[:axis]), -1)
    _second(rows, matrix(x, axis), math.prod(x.shape[axis + 1 :]))
    return out
