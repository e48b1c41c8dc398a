"""Sorting, selecting and searching along a split axis: values, balance and bytes."""

import numpy as np
import pytest

import shardwise as sw
from shardwise import Replicate, Shard
from shardwise.errors import FallbackWarning
from shardwise.kernels.reference import order
from shardwise.ops import fallback
from shardwise.ops.indexing import topk
from tests.support import assert_same, peak_of, sample, slow

pytestmark = pytest.mark.filterwarnings("error::shardwise.errors.FallbackWarning")
on_ranks = pytest.mark.ranks(3)
N = 30_001
RNG = np.random.default_rng(0)
VECTORS = {
    "random": RNG.normal(size=N),
    "sorted": np.arange(N, dtype=np.float32),
    "reversed": np.arange(N)[::-1],
    "all equal": np.ones(N, np.int32),
    "zipf": RNG.zipf(1.3, N),
    "half nan": np.where(RNG.random(N) < 0.5, np.nan, RNG.integers(-3, 3, N)),
    "bool": RNG.random(999) < 0.1,
    "complex": RNG.integers(0, 5, 200)
    + 1j * np.where(RNG.random(200) < 0.1, np.nan, RNG.integers(0, 5, 200)),
    "two": np.array([2.0, -np.inf], np.float16),
}
each_vector = pytest.mark.parametrize("a", VECTORS.values(), ids=VECTORS)
METHODS = (
    "lower higher nearest midpoint inverted_cdf averaged_inverted_cdf closest_observation "
    "interpolated_inverted_cdf hazen weibull median_unbiased normal_unbiased"
)


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    monkeypatch.setattr(fallback, "_limit", 0)


def split(a, axis=0):
    return sw.shard_tensor(a, sw.init_mesh(), [Shard(axis)])


def assert_equal(found, expected):
    assert (found.shape, found.dtype) == (np.shape(expected), expected.dtype)
    np.testing.assert_array_equal(found.numpy(), expected)


@on_ranks
@each_vector
def test_a_sort_is_stable_and_sends_each_element_at_most_once(a):
    x = split(a)
    with sw.comm_log() as log:
        ordered = np.sort(x)
    places = np.argsort(a, kind="stable")
    assert ordered.placements == np.argsort(x).placements == (Shard(0),)
    assert_equal(ordered, a[places])
    assert_equal(np.argsort(x), places)
    arriving = (places[x.local_slices] * 3 // len(a) != sw.rank()).sum()
    assert log.bytes_received <= arriving * a.itemsize + 2000


@on_ranks
@pytest.mark.parametrize("name", ["random", "reversed", "zipf"])
def test_no_rank_holds_much_more_than_its_share(name):
    x = split(VECTORS[name])
    for function, shares in [(np.sort, 2.5), (np.argsort, 6), (np.median, 1.5)]:
        assert peak_of(lambda function=function: function(x)) < shares * x.nbytes / 3


@on_ranks
def test_columns_too_few_to_share_are_sorted_in_place():
    a = sample((1000, 1, 2)).astype(sw.bfloat16)
    a[::7] = np.nan
    ordered = np.sort(split(a[..., :1]), axis=0)
    assert ordered.placements == (Shard(0),)
    assert_same(ordered, np.sort(a[..., :1].astype("f4"), axis=0).astype(a.dtype))
    assert_same(np.argsort(split(a), axis=0), np.argsort(a.astype("f4"), axis=0, kind="stable"))
    assert np.sort(split(np.zeros(0))).shape == (0,)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(40_000, 1), (0, 20_000, 20_001), (9000,) * 5, (3, 40_000, 0, 2)])
def test_the_compiled_merge_is_stable_and_puts_nan_last(lengths):
    rng = np.random.default_rng(0)
    runs = np.concatenate(
        [np.sort(rng.choice([-0.0, 0.0, np.nan, 1, -2], n), kind="stable") for n in lengths]
    )
    assert order.merge(runs.copy(), lengths, "stable").tobytes() == np.sort(runs, kind="stable").tobytes()


@on_ranks
def test_results_stay_replicated_where_they_once_were(monkeypatch):
    monkeypatch.setattr(fallback, "_limit", 2**20)
    a = VECTORS["zipf"][:50]
    for function in (np.sort, np.argsort, np.unique, lambda x: np.partition(x, 3), lambda x: np.isin(x, [1])):
        monkeypatch.setattr(fallback, "_warned", set())
        with pytest.warns(FallbackWarning, match="replicated result"):
            assert function(split(a)).placements == (Replicate(),)
    assert np.median(split(a)).local == np.median(a)


@on_ranks
@pytest.mark.parametrize("name", [name for name in VECTORS if name not in ("complex", "bool", "two")])
def test_a_median_is_exact_and_moves_only_samples(name):
    a = VECTORS[name]
    for function in (
        np.median,
        np.nanmedian,
        lambda x: np.percentile(x, 99.5),
        lambda x: np.nanquantile(x, 0.3),
    ):
        with sw.comm_log() as log:
            found = function(split(a))
        assert_equal(found, function(a))
        assert log.bytes_received < a.nbytes * 2 / 9 / 20


@on_ranks
@pytest.mark.parametrize("method", ["linear", *map(slow, METHODS.split())])
def test_quantiles_by_every_method(method):
    a, q = sample((40, 3), np.float32), np.array([[0, 0.01, 0.0625, 0.25], [0.5, 0.5125, 0.99, 1]])
    gaps = np.where(a > 0.5, np.nan, a)
    for function, data, quantiles, options in [
        (np.quantile, a.ravel(), q, {}),
        (np.percentile, (a * 9).astype(int), 30, {"axis": 0, "keepdims": True}),
        (np.quantile, a.astype(np.int16), [0, 1], {}),
        (np.nanquantile, gaps, q[1], {"axis": 0}),
    ]:
        expected = function(data, quantiles, method=method, **options)
        assert_equal(function(split(data), quantiles, method=method, **options), expected)


@on_ranks
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_medians_of_columns_with_nan_and_extremes():
    a = sample((3000, 6))
    a[:, 0], a[5, 1], a[:, 2], a[:, 3] = np.nan, np.nan, np.inf, np.arange(3000) % 2
    for function in (np.median, np.nanmedian):
        with sw.comm_log() as log:
            found = function(split(a), axis=0)
        assert_equal(found, function(a, axis=0))
        assert log.bytes_received < a.nbytes * 2 / 9 / 5
    assert_equal(np.median(split(np.full(3, 1.7e308))), np.float64(1.7e308))
    assert_equal(np.median(split(VECTORS["bool"])), np.float64(0))


@on_ranks
def test_along_a_whole_axis_nothing_is_sent():
    a = sample((7, 9))
    x = split(a)
    functions = [np.sort, np.argsort, lambda y: np.partition(y, 4), lambda y: np.argpartition(y, -2)]
    functions += [lambda y: np.median(y, 1), lambda y: np.nanpercentile(y, [5, 50], 1)]
    functions += [lambda y: np.searchsorted([-1, 0, 1], y), lambda y: np.isin(y, a[::2, 0], invert=True)]
    with sw.comm_log() as log:
        results = [function(x) for function in functions]
        best = sw.topk(x, 2)[0]
    assert not log.events
    for found, function in zip(results, functions, strict=True):
        assert_equal(found, function(a))
    assert_equal(best, np.sort(a)[:, :-3:-1])


@on_ranks
@each_vector
def test_unique(a):
    for options in ({}, {"equal_nan": False}):
        found = np.unique(split(a), True, True, True, **options)
        for part, expected in zip(found, np.unique(a, True, True, True, **options), strict=True):
            assert part.placements == (Shard(0),)
            assert_equal(part, expected)


@pytest.mark.slow
@on_ranks
def test_unique_sends_no_repeats_and_takes_rows():
    with sw.comm_log() as log:
        assert_equal(np.unique(split(np.arange(N) % 10)), np.arange(10))
    assert log.bytes_received < 1000
    a = RNG.integers(0, 2, (30, 2, 2)).astype(float)
    a[3:5] = np.nan
    wide = np.tile(RNG.integers(0, 1000, (20, 16)), (2, 1))
    for data, axis in [(a, 0), (a[5:], 2), (wide, 0), (np.zeros(0), None), (np.arange(5) % 2, 0)]:
        found = np.unique(split(data), True, True, True, axis)
        for part, expected in zip(found, np.unique(data, True, True, True, axis), strict=True):
            assert_equal(part, expected)


@pytest.mark.slow
@on_ranks
@each_vector
def test_searching_a_split_vector_for_split_values(a):
    ordered, values = np.sort(a), np.concatenate([a[:50], a[:50] * 2]).reshape(-1, 2)
    for side in ("left", "right"):
        with sw.comm_log() as log:
            found = np.searchsorted(split(ordered), split(values), side)
        assert_equal(found, np.searchsorted(ordered, values, side))
        assert log.bytes_received < 3000
    sorter = np.argsort(a)
    assert_equal(
        np.searchsorted(split(a), values, sorter=split(sorter)), np.searchsorted(a, values, sorter=sorter)
    )
    # Neither operand is sorted or unique.
    assert_equal(np.isin(split(values), split(a)), np.isin(values, a))


@on_ranks
def test_isin_keeps_large_integers_apart():
    tests = np.array([2**63 + 1, 2**62 + 1, 2**64 - 1, 5], np.uint64)
    assert_equal(np.isin(split([2**62, 2**62 + 1, -1]), split(tests)), np.array([False, True, False]))


@on_ranks
@pytest.mark.parametrize("name", [name for name in VECTORS if name != "complex"])
@pytest.mark.parametrize("sorts", [False, slow(True)])
def test_topk_breaks_ties_by_index(name, sorts, monkeypatch):
    a = VECTORS[name][:600]
    k = min(100 if sorts else 5, len(a))
    monkeypatch.setattr(topk, "_FEW_CANDIDATES", 0)
    ranks = np.unique(a, return_inverse=True)[1]
    for largest in (True, False):
        with sw.comm_log() as log:
            values, indices = sw.topk(split(a), k, largest=largest)
        expected = np.argsort(-ranks if largest else ranks, kind="stable")[:k]
        assert_equal(indices, expected)
        assert_equal(values, a[expected])
        assert sorts or len(a) < 600 or log.bytes_received == 2 * k * (a.itemsize + 2)


@on_ranks
def test_compiled_and_explained():
    def spread(x):
        ordered = np.sort(x * 2)
        return ordered[1:] - ordered[:-1] + np.nanmedian(x)

    a = VECTORS["random"]
    with sw.comm_log() as log:
        found = sw.compile(spread)(split(a))
    assert_same(found, spread(a))
    assert sw.explain(spread, split(a)).bytes_received == pytest.approx(log.bytes_received, 0.1)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: np.partition(x, 3), ValueError),
        (lambda x: np.partition(x, 0.5), TypeError),
        (lambda x: np.quantile(x, 1.5), ValueError),
        (lambda x: np.percentile(x, 5, method="best"), ValueError),
        (lambda x: np.median(x, 2), np.exceptions.AxisError),
        (lambda x: np.searchsorted(x, 1), ValueError),
        (lambda x: np.searchsorted(x[0], 1, "middle"), ValueError),
        (lambda x: np.bitwise_or.at(x, [0], 1), TypeError),
        (lambda x: np.put_along_axis(x, np.zeros(3, int), 1, 0), ValueError),
    ],
)
def test_errors_are_numpys(call, error):
    with pytest.raises(error):
        call(np.ones((3, 3)))
    with pytest.raises(error) as caught:
        call(sw.ones((3, 3), sw.init_mesh()))
    assert isinstance(caught.value, sw.ShardwiseError)


def test_topk_refuses_a_bad_k():
    for k in (4, -1, 1.0):
        with pytest.raises(ValueError, match="from 0 to the axis's length of 3"):
            sw.topk(sw.ones(3, sw.init_mesh()), k)
