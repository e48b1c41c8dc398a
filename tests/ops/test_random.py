import json

import numpy as np
import pytest
from scipy import stats

import shardwise as sw
from shardwise.ops.random import bernoulli_like
from tests.support import all_layouts, world_meshes


def draws(shape, mesh, layout=None):
    rng = sw.random.default_rng(3)
    x = rng.normal(shape, mesh, layout)
    others = rng.normal(shape, mesh, layout, dtype="f4"), rng.uniform(shape, mesh, layout)
    return x, *others, rng.integers(0, 3 * 2**61, shape, mesh, layout), bernoulli_like(rng, x, 0.3)


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("shape", [(6, 10), (2, 40_001), (3, 9_001, 2), ()])
def test_same_bits_in_any_layout_without_traffic(shape):
    whole = [x.numpy() for x in draws(shape, sw.ProcessMesh([sw.rank()]))]
    mesh = world_meshes()[-1]
    for layout in all_layouts(mesh, len(shape), None):
        with sw.comm_log() as log:
            tensors = draws(shape, mesh, layout)
        assert not log.events
        for x, expected in zip(tensors, whole, strict=True):
            assert x.dist_attr is layout and x.local.tobytes() == expected[x.local_slices].tobytes()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_distributions(mesh, dtype):
    rng, n = sw.random.default_rng(0), 100_000
    first, second = (rng.normal(2, 3, n, mesh, dtype=dtype).numpy() for _ in range(2))
    assert first.dtype == dtype and stats.kstest(first, "norm", (2, 3)).pvalue > 1e-3
    assert (
        stats.kstest(rng.uniform(n, mesh, low=-1, high=3, dtype=dtype).numpy(), "uniform", (-1, 4)).pvalue
        > 1e-3
    )
    for a, b in [(first, second), (first[1:], first[:-1]), (first[1:], second[:-1])]:
        assert abs(np.corrcoef(a, b)[0, 1]) < 4 / n**0.5


def test_integers_are_even_over_their_range(mesh):
    rng = sw.random.default_rng(0)
    counts = np.bincount(rng.integers(-3, 4, 70_000, mesh, dtype="i1").numpy() + 3)
    assert len(counts) == 7 and stats.chisquare(counts).pvalue > 1e-3
    wide = rng.integers(3 * 2**62, 30_000, mesh, dtype="u8").numpy()
    assert abs((wide < 2**62).mean() - 1 / 3) < 0.015
    assert abs((rng.integers(-(2**63), 2**63, 30_000, mesh).numpy() < 0).mean() - 0.5) < 0.015
    assert set(rng.integers(1, 2, 99, mesh, endpoint=True).tolist()) == {1, 2}


@pytest.mark.parametrize("dtype", [np.float16, sw.bfloat16])
def test_uniform_halves_stay_below_one(mesh, dtype):
    assert sw.random.default_rng(0).uniform(50_000, mesh, dtype=dtype).numpy().max() < 1


def test_state_resumes_the_stream(mesh):
    rng, other = sw.random.default_rng([5, 2**80]), sw.random.default_rng(0)
    first = rng.normal(4, mesh).tolist()
    other.state = json.loads(json.dumps(rng.state))
    assert other.normal(4, mesh).tolist() == rng.normal(4, mesh).tolist() != first


def test_the_stream_of_a_seed_is_fixed(mesh):
    assert sw.random.default_rng(0).integers(1000, 4, mesh).tolist() == [192, 718, 688, 917]


@pytest.mark.ranks(2)
def test_ranks_share_an_unseeded_generator(mesh):
    seed = sw.random.default_rng().state["seed"]
    assert sw.from_local(np.array([seed]), mesh, [sw.Shard(0)]).tolist() == [seed, seed]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda rng, mesh: rng.normal((2, 3)), ValueError),
        (lambda rng, mesh: rng.normal(3, mesh, scale=-1), ValueError),
        (lambda rng, mesh: rng.normal(3, mesh, mean=1), ValueError),
        (lambda rng, mesh: rng.normal(3, mesh, dtype=int), TypeError),
        (lambda rng, mesh: rng.normal(3, mesh, [sw.Shard(1)]), ValueError),
        (lambda rng, mesh: rng.uniform(3, mesh, high=[1, 2, 3]), TypeError),
        (lambda rng, mesh: rng.integers(3, mesh), TypeError),
        (lambda rng, mesh: rng.integers(4, 4, 3, mesh), ValueError),
        (lambda rng, mesh: rng.integers(300, 3, mesh, dtype="u1"), OverflowError),
        (lambda rng, mesh: sw.random.default_rng(-1), ValueError),
        (lambda rng, mesh: sw.random.default_rng(1.5), TypeError),
    ],
)
def test_a_refused_call_draws_nothing(mesh, call, error):
    rng = sw.random.default_rng(0)
    with pytest.raises(error) as caught:
        call(rng, mesh)
    assert isinstance(caught.value, sw.ShardwiseError) and rng.state["draws"] == 0


def test_the_fused_mask_has_the_bits_of_the_plain_one(mesh):
    large, small = (
        bernoulli_like(sw.random.default_rng(1), sw.zeros(n, mesh), 0.3).numpy() for n in (50_000, 4_000)
    )
    assert np.array_equal(large[:4_000], small) and abs(large.mean() - 0.3) < 0.01
