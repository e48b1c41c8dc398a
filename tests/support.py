"""Meshes, layouts and inputs for tests that compare with plain NumPy."""

import contextlib
import itertools
import tracemalloc

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard


def slow(*values):
    """A case of `parametrize` that `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


@contextlib.contextmanager
def without_fallback():
    """Whatever would gather raises, and results stay split."""
    limit = sw.set_fallback_limit(0)
    try:
        yield
    finally:
        sw.set_fallback_limit(limit)


def world_meshes():
    """The 1-D mesh of this job, and a 2-D one where the size allows."""
    size = sw.world_size()
    return [sw.init_mesh(), *([sw.init_mesh((2, -1))] if size % 2 == 0 and size > 2 else [])]


def all_layouts(mesh, ndim, partial="sum"):
    """Every layout, with every nesting order. `partial=None` leaves partial ones out."""
    options = [Replicate(), *map(Shard, range(ndim)), *([Partial(partial)] if partial else [])]
    for placements in itertools.product(options, repeat=mesh.ndim):
        axes = [[d for d, p in enumerate(placements) if p == Shard(axis)] for axis in range(ndim)]
        owed = {d: partial for d, p in enumerate(placements) if isinstance(p, Partial)}
        for mapping in itertools.product(*map(itertools.permutations, axes)):
            yield sw.DistAttr(mesh, mapping, owed)


def distribute(array, attr, requires_grad=False):
    """Like `shard_tensor`, but every rank of a partial sum holds a real term, not just zeros."""
    array = np.asarray(array)
    x = sw.shard_tensor(array, attr.mesh, attr)
    if (
        attr.reduction == "sum"
        and array.dtype.kind in "iufc"
        and array.itemsize > 2
        and sw.rank() in attr.mesh
    ):
        index, count = attr.mesh.index(sw.rank(), attr.partial), attr.mesh.count(attr.partial)
        term = np.array(index or -sum(range(count))).astype(array.dtype)
        with x.edit_local() as block:
            block += term
    x.requires_grad = requires_grad
    return x


def sample(shape, dtype=np.float64, seed=0):
    """The same values on every rank."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "biu":
        return np.asarray(rng.integers(0, 2 if dtype is bool else 10, shape)).astype(dtype)
    values = rng.normal(size=shape) + (1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else 0)
    return np.asarray(values).astype(dtype)


def assert_same(actual, expected, tolerance=None):
    """Value, shape and dtype."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    value = actual.numpy(everywhere=True)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(value, expected)
        return
    tolerance = tolerance or {2: 2e-2, 4: 2e-5}.get(expected.real.itemsize, 1e-10)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(value.astype(wide), expected.astype(wide), rtol=tolerance, atol=tolerance)


def peak_of(action):
    """The most bytes that a second call holds at once."""
    action()
    sw.release_memory()
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
