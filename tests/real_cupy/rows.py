"""A row of the op table in another dtype, forward and backward, on the GPU as on the CPU."""

import warnings

import numpy as np

import shardwise as sw
from shardwise.backend.dtypes import is_float
from tests.op_table.harness import all_rows

DTYPES = [*map(np.dtype, "dfeDFlihbLIHB?"), sw.bfloat16]

# CuPy has none of these, or none for complex numbers, or lacks what their gradients need.
REFUSED = {
    *(f"ufuncs: {name}" for name in ("bitwise_count", "spacing")),
    *(f"ufuncs: scipy {name}" for name in ("erfi", "dawsn", "j1", "i1", "jv", "yv", "iv", "kv")),
}


def variants(name):
    """The row's arguments in each dtype. Those that vary are the float64 ones, or else the first."""
    arguments = all_rows()[name].arguments
    kinds = [x.dtype for x in arguments]
    varied = kinds[0] if kinds and float not in kinds else float
    for dtype in DTYPES:
        with warnings.catch_warnings(action="ignore"):
            yield dtype, [x.astype(dtype) if x.dtype == varied else x for x in arguments]


def outcome(name, arguments, mesh, device, split=False, wrap=lambda function: function):
    """The shape and dtype of each output and gradient."""
    row = all_rows()[name]
    tensors = [
        sw.shard_tensor(x, mesh, [sw.Shard(0)] if x.ndim and split else None, device=device)
        for x in arguments
    ]
    for position in row.differentiated:
        tensors[position].requires_grad = is_float(tensors[position].dtype)

    def step(*tensors):
        outputs = row.function(*tensors)
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        for output in outputs:
            if getattr(output, "requires_grad", False):
                ones = sw.shard_tensor(np.ones(output.shape, output.dtype), output.mesh, device=device)
                output.backward(ones, retain_graph=True)
        return outputs

    with np.errstate(all="ignore"):
        results = [*wrap(step)(*tensors), *(tensor.grad for tensor in tensors)]
    results = [result for result in results if isinstance(result, sw.DistTensor)]
    assert all(result.local is None or result.local.dtype == result.dtype for result in results)
    return [(result.shape, result.dtype) for result in results]


def is_refusal(name, dtype, error):
    """Whether it is the documented error for what CuPy lacks."""
    may_lack = name in REFUSED or (dtype.kind == "c" and ("scipy" in name or "histogram" in name))
    return may_lack and isinstance(error, sw.ShardwiseError) and "CuPy has no " in str(error)
