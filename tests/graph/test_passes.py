import numpy as np
import pytest

import shardwise as sw
from shardwise import Replicate, Shard
from tests.support import assert_same, distribute, sample, world_meshes

pytestmark = pytest.mark.ranks(3, 4)

A = sample((7, 5))


def logged(fn, *args):
    step = sw.compile(fn)
    with sw.comm_log() as log:
        return step(*args), step.program.op_counts, log


def partial(array, mesh, mapping=None, op="sum"):
    return distribute(array, sw.DistAttr(mesh, mapping or [-1] * array.ndim, {0: op}))


def test_dead_code_is_dropped_but_random_streams_still_advance(mesh):
    rng, twin = sw.random.default_rng(0), sw.random.default_rng(0)

    def fn(x, rng):
        np.exp(x).reshard(None), rng.normal((3,), mesh)
        return x + rng.normal((5,), mesh)

    x = sw.shard_tensor(A, mesh, [Shard(0)])
    result, counts, log = logged(fn, x, rng)
    assert counts == {"random_normal": 1, "add": 1} and not log.events
    assert_same(result, fn(x, twin).numpy())


def test_repeated_expressions_and_reshards_run_once(mesh):
    def fn(x):
        return np.exp(x).reshard(None) * np.exp(x).reshard(None) + x.reshard(None).reshard([Shard(0)]).sum()

    result, counts, log = logged(fn, sw.shard_tensor(A, mesh, [Shard(0)]))
    assert counts["exp"] == 1 and log.counts["all_gather"] <= 2
    assert_same(result, np.exp(2 * A) + A.sum())


def test_a_reshard_there_and_back_is_dropped(mesh):
    result, _, log = logged(
        lambda x: x.reshard([Shard(1)]).reshard([Shard(0)]), sw.shard_tensor(A, mesh, [Shard(0)])
    )
    assert not log.events
    assert_same(result, A)


def test_expressions_that_only_look_alike_are_kept_apart(mesh):
    rng = sw.random.default_rng(0)

    def fn(x):
        return x * 0.0, x * -0.0, x * 1, x * 1.0, rng.normal((4,), mesh), rng.normal((4,), mesh)

    (zero, minus_zero, whole, real, first, second), _, _ = logged(fn, sw.arange(1, 5, mesh, [Shard(0)]))
    assert not np.signbit(zero.numpy()).any() and np.signbit(minus_zero.numpy()).all()
    assert (whole.dtype, real.dtype) == (np.int64, np.float64)
    assert (first.numpy() != second.numpy()).all()


def test_an_allreduce_and_a_slice_become_a_reduce_scatter(mesh):
    result, _, log = logged(lambda x: x.reshard([Replicate()]).reshard([Shard(0)]), partial(A, mesh))
    assert log.counts == {"reduce_scatter": 1}
    assert_same(result, A)

    def both(x):
        whole = x.reshard([Replicate()])
        return whole, whole.reshard([Shard(0)])

    assert logged(both, partial(A, mesh))[2].counts == {"all_reduce": 1}


def test_small_reductions_share_a_message():
    for mesh in world_meshes():
        arrays = [A, sample(()), sample((0, 2)), sample((3,), seed=1)]
        uneven = [1, -1] if mesh.ndim > 1 else None
        terms = [partial(array, mesh, None if index else uneven) for index, array in enumerate(arrays)]
        results, _, log = logged(lambda terms: [np.tanh(term) for term in terms], terms)
        assert log.counts == {"all_reduce": 1}
        for result, array in zip(results, arrays, strict=True):
            assert_same(result, np.tanh(array))


def test_large_unlike_and_dependent_reductions_stay_apart(mesh):
    def fn(large, single, highest, x):
        centered = x - np.tanh(x.sum())
        return np.tanh(large), np.tanh(single), np.tanh(highest), np.tanh((centered**2).sum() / 1e3)

    large, single = sample((100, 100)), A.astype(np.float32)
    x = sw.shard_tensor(A, mesh, [Shard(0)])
    results, _, log = logged(fn, partial(large, mesh), partial(single, mesh), partial(A, mesh, op="max"), x)
    assert log.counts == {"all_reduce": 5}
    for result, expected in zip(results, fn(large, single, A, A), strict=True):
        assert_same(result, expected)


def test_what_is_done_twice_to_save_memory_stays_twice(mesh):
    w = sw.shard_tensor(sample((5, 5)), mesh, requires_grad=True)
    sw.nn.fully_shard([w], 0)

    def step(x):
        x = x.detach()
        x.requires_grad = True
        sw.nn.recompute(lambda x: np.tanh(x @ w), x).sum().backward()
        return x.grad

    x = sw.shard_tensor(A, mesh, [Shard(0)])
    _, counts, log = logged(lambda x: (np.tanh(x @ w).sum().detach(), step(x)), x)
    assert counts["tanh"] == 2 and log.counts["all_gather"] == 3
