"""A seed gives NumPy's numbers, and leaves the generator where NumPy leaves it."""

import copy
import tracemalloc

import numpy as np
import pytest

import shardwise as sw
import shardwise.numpy as snp
from shardwise.io.agreement import gathered
from shardwise.numpy import draws
from tests.support import assert_same

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.ranks(3)]

BOTH = """
random((31, 7)); uniform(-1, 2, (3, 101)); uniform(np.arange(7), 9, (31, 7)); normal(1, 2, size=(2, 3, 50))
standard_normal(201); normal(np.arange(300.0)); uniform(0, np.arange(300) + 1); poisson(3, 200)
binomial(5, 0.3, 200); gamma([1, 2], 2, (100, 2)); beta(a=1, b=2, size=200); exponential(size=200)
choice(9, 200); choice([1.5, 2.5], (100, 2), p=[0.2, 0.8]); choice(np.arange(300), 200, False)
permutation(300); permutation(np.arange(300).reshape(100, 3)); dirichlet([1, 2, 3], 150)
multinomial(9, [0.2, 0.8], 150); multivariate_normal([0, 1], [[2, 1], [1, 2]], 150)
"""
NEW = """
random((3, 101), np.float32); random(301, dtype='f'); random(200); integers(5, size=201); random(200)
integers(0, 200, (50, 31), np.uint8); integers(-9, 40000 - 9999, 700, dtype=np.int16, endpoint=True)
integers(0, 2, 1111, bool); standard_normal(301, np.float32); random(out=np.empty((30, 20), order='F'))
standard_gamma(2, 301, np.float32); permuted(np.arange(100)); choice(np.ones((9, 99)).cumsum(1), 20, axis=1)
"""
LEGACY = "rand(31, 7); randn(201); randint(9, size=200); randint(0, 130, 1111, np.uint8); ranf(200)"
GENERATORS = {
    "default": (lambda np: np.random.default_rng(5), BOTH + NEW),
    "philox": (lambda np: np.random.Generator(np.random.Philox(5)), BOTH + NEW),
    "global": (lambda np: np.random.seed(5) or np.random, BOTH + LEGACY),
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_seed_gives_numpys_numbers(kind, split_from, monkeypatch):
    split_from(1024)
    monkeypatch.setattr(draws, "PIECE", 37)
    make, text = GENERATORS[kind]
    calls = [call for line in text.split("\n") if line for call in line.split("; ")]

    def drawn(np):
        rng, rows = make(np), np.arange(600).reshape(100, 6)
        results = [eval(f"rng.{call}", {"rng": rng, "np": np}) for call in calls]
        rng.shuffle(rows[10:])
        return [*results, rows], (rng.random(), rng.normal(), rng.random(2).tolist())

    (ours, our_next), (theirs, their_next) = drawn(snp), drawn(np)
    for call, actual, expected in zip([*calls, "shuffle"], ours, theirs, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), call
        np.testing.assert_allclose(actual.numpy(), expected, 1e-13, 1e-13, err_msg=call)
        assert actual.local.size < actual.size or actual.nbytes < 1024, call
    assert our_next == their_next


def test_without_a_seed_ranks_share_one(monkeypatch):
    monkeypatch.setattr(snp.random, "_is_shared", False)
    np.random.seed(sw.rank())
    random = snp.random
    sources = [random, random.default_rng(), random.RandomState(), random.Generator(random.PCG64())]
    sources += [random.default_rng(random.SeedSequence().spawn(1)[0]), copy.deepcopy(sources[3])]
    numbers = [source.random() for source in sources]
    random.seed()
    everyones = gathered(np.array([*numbers, random.rand(), random.default_rng().random()]))
    assert (everyones == everyones[0]).all() and len(set(everyones[0])) == everyones.shape[1] - 1


@pytest.mark.parametrize("name", ["random", "standard_normal"])
def test_memory_follows_the_shard(name):
    rng = snp.random.default_rng(0)
    tracemalloc.start()
    try:
        a = getattr(rng, name)((3000, 500))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.5 * a.nbytes
    assert_same(a[-1], getattr(np.random.default_rng(0), name)((3000, 500))[-1])
