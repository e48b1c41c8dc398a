"""Fused loops as CUDA."""

import numpy as np
import pytest

import shardwise as sw
from benchmarks import programs
from shardwise.graph.passes import fusion
from tests.graph.test_loop_arithmetic import check_ufuncs
from tests.graph.test_loops import by_blocks, loops
from tests.graph.test_random_loops import check
from tests.support import assert_same, sample, slow


@pytest.fixture(autouse=True)
def _fuse_everything(monkeypatch, cupy):
    monkeypatch.setattr(fusion, "FUSED_FROM_ELEMENTS", 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("seeds", [range(4), slow(range(4, 30))], ids=str)
def test_random_loops_equal_numpy(seeds):
    assert sum(check(seed, "cuda") for seed in seeds) >= len(seeds)


@pytest.mark.parametrize("kind", ["float32", *map(slow, ["float64", "int32", "int8", "uint64", "bool"])])
def test_ufuncs(kind):
    check_ufuncs(kind, "cuda", [np])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (programs.conjugate_gradients, [(40, 30)]),
        slow(programs.gray_scott, [(9, 30), (9, 30)]),
        slow(programs.k_means, [(300, 5), (3, 5)]),
        slow(programs.gravity, [(70, 3), (70,)]),
    ],
)
def test_whole_programs(function, shapes, mesh):
    inputs = [sample(shape, seed=at) / 4 for at, shape in enumerate(shapes)]
    step = sw.compile(function)
    assert_same(step(*(by_blocks(x, mesh, device="cuda") for x in inputs)), function(*inputs))
    assert loops(step)
