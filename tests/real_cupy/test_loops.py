"""The loops that `sw.compile` generates, on the real CuPy. test_compile.py then compiles them."""

from unittest.mock import Mock

import numpy as np
import pytest

import shardwise as sw
from shardwise.graph.codegen import cuda
from shardwise.graph.passes import fusion
from tests.op_table.harness import all_rows
from tests.real_cupy import driver  # noqa: F401
from tests.real_cupy.rows import outcome, variants

DTYPES = (np.float64, np.float32, sw.bfloat16, np.int64, np.uint8, bool)


@pytest.fixture(autouse=True)
def fuse_tiny_tensors(monkeypatch):
    monkeypatch.setattr(fusion, "FUSED_FROM_ELEMENTS", 1)


def with_a_neighbour(step):
    """A single op may get no loop, so each result also goes through another."""

    def longer(*tensors):
        return [np.where(x != 0, x, x) if isinstance(x, sw.DistTensor) else x for x in step(*tensors)]

    return longer


@pytest.mark.parametrize("name", all_rows())
def test_compiled_row(name, mesh):
    for dtype, arguments in variants(name):
        if dtype not in DTYPES:
            continue
        try:
            expected = outcome(name, arguments, mesh, "cuda", wrap=with_a_neighbour)
        except Exception:
            # The other files tell whether it may fail.
            continue
        assert (
            outcome(name, arguments, mesh, "cuda", wrap=lambda step: sw.compile(with_a_neighbour(step)))
            == expected
        ), dtype


@pytest.mark.ranks(3)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_stencil_with_halos_and_reductions(mesh, axis, monkeypatch):
    def step(u):
        v = np.roll(u, 1, 0) + np.roll(u, -1, 1) - 2 * np.pad(u[1:-1, 1:-1], 1, "edge")
        return v, (v * v).sum(), abs(v).max(axis=0)

    monkeypatch.setattr(cuda, "launcher", Mock(wraps=cuda.launcher))
    u = sw.shard_tensor(np.ones((20, 31), np.float32), mesh, [sw.Shard(axis)], device="cuda")
    results = [result.numpy() for result in sw.compile(step)(u)]
    assert [result.shape for result in results] == [(20, 31), (), (31,)]
    assert cuda.launcher.called
