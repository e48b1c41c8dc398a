"""Differences along an axis."""

import numpy as np

from shardwise.comm.devices import Array
from shardwise.runtime.kernels.tuning import tunable


@tunable
def difference(x: Array, out: Array, *, n: int, axis: int) -> Array:
    """np.diff into `out`."""
    subtract = np.not_equal if x.dtype == bool else np.subtract
    later, earlier = ((*[slice(None)] * axis, cut) for cut in (slice(1, None), slice(-1)))
    for _ in range(n - 1):
        x = subtract(x[later], x[earlier])
    return subtract(x[later], x[earlier], out=out)
