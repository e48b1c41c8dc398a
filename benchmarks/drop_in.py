"""The same NumPy code on the arrays of `shardwise.numpy` and on DistTensors of the same layout."""

from collections.abc import Callable
from functools import partial

import numpy as np

import shardwise as sw
import shardwise.numpy as snp
from benchmarks import works
from benchmarks.timing import Contender, Trial
from shardwise.examples.conjugate_gradient import solve

SIDE = 2048


def stencil(u):
    u[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return u


def standardized(x):
    return (x - x.mean(axis=0)) / x.std(axis=0)


WORKS = {
    "drop-in elementwise": lambda x: np.sqrt(x * x + 1) - 0.5 * x,
    "drop-in stencil": stencil,
    "drop-in compiled stencil": sw.compile(stencil),
    "drop-in statistics": standardized,
    "drop-in matmul": lambda x: x @ (x[:, :64].T @ x).T,
    "drop-in conjugate gradient": lambda x: solve(x, max_iterations=3)[0],
}


def _trial(make: Callable, work: Callable) -> Trial:
    return Trial(partial(work, make(works.normal(SIDE, SIDE).astype(float))), lambda result: result.numpy())


def _contender(make: Callable) -> Contender:
    return {name: partial(_trial, make, work) for name, work in WORKS.items()}


ARRAYS = _contender(snp.array)
TENSORS = _contender(lambda values: sw.shard_tensor(values, sw.init_mesh(), [sw.Shard(0)]))
