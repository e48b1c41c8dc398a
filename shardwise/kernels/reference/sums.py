"""Sums of many arrays."""

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.backend.dtypes import working_dtype
from shardwise.kernels.registry import accelerated


@accelerated(work=lambda *terms: getattr(terms[0], "size", 0) * (len(terms) > 2))
def sum_arrays(*terms: Array) -> Array:
    dtype = np.result_type(*(getattr(term, "dtype", term) for term in terms))
    model = next(term for term in terms if hasattr(term, "flags"))
    total = buffers.empty_like(model, dtype=working_dtype(dtype))
    if len(terms) == 1:
        total[...] = terms[0]
    else:
        np.add(terms[0], terms[1], out=total, dtype=total.dtype)
    for term in terms[2:]:
        np.add(total, term, out=total)
    return buffers.contiguous(total, dtype)
