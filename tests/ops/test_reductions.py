import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from tests.support import assert_same, sample

pytestmark = pytest.mark.ranks(3)


@pytest.mark.parametrize(
    "function",
    [
        np.var,
        np.prod,
        np.any,
        np.argmax,
        np.nanmean,
        np.count_nonzero,
        np.linalg.norm,
        lambda x: x.std(0),
        lambda x: x.argmin(0),
        lambda x: x.cumsum(0),
        lambda x: np.allclose(x, x),
        lambda x: np.average(x, 0, np.arange(3000)),
        lambda x: np.histogram(x, 5)[0],
        lambda x: np.bincount((x[:, 0] > 0).astype(int)),
    ],
)
def test_only_summaries_travel(mesh, function):
    array = sample((3000, 2))
    x = sw.shard_tensor(array, mesh, [Shard(0)])
    with sw.comm_log() as log:
        result = function(x)
        if isinstance(result, sw.DistTensor):
            result = result.reshard(result.dist_attr.reduced())
    assert log.bytes_received <= 128 and len(log.events) <= 3
    sw.testing.assert_close(result, function(array))


def test_along_a_whole_axis_nothing_travels(mesh):
    x = sw.shard_tensor(sample((7, 4)), mesh, [Shard(0)])
    with sw.comm_log() as log:
        results = x.var(1), x.argmax(1), x.cumsum(1), np.linalg.norm(x, axis=1)
    assert not log.events and all(result.placements == (Shard(0),) for result in results)


def test_variance_of_many_float32_around_a_large_mean(mesh):
    array = (1e4 + sample(600_000)).astype("f4")
    assert float(sw.shard_tensor(array, mesh, [Shard(0)]).var()) == pytest.approx(array.var(dtype="f8"), 1e-5)


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (np.max, [2.0, 1, 2], [0.5, 0, 0.5]),
        (np.linalg.norm, [0.0, 0, 0], [0.0, 0, 0]),
        (np.std, [3.0, 3, 3], [0.0, 0, 0]),
        (np.nansum, [1.0, np.nan, 2], [1.0, 0, 1]),
        (np.nanvar, [1.0, np.nan, 3], [-1.0, 0, 1]),
    ],
)
def test_gradients_where_differences_cannot_tell(mesh, function, values, expected):
    x = sw.shard_tensor(values, mesh, [Shard(0)], requires_grad=True)
    function(x).backward()
    assert_same(x.grad, expected)


def test_comparisons_give_python_bools(mesh):
    x = sw.shard_tensor([1.0, np.nan], mesh, [Shard(0)])
    assert np.array_equal(x, x) is False and np.array_equal(x, [1, np.nan], equal_nan=True) is True
    assert np.array_equal(x, [1.0]) is False and np.allclose(x, x + 1e-9, equal_nan=True) is True


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: x[:0].argmax(), ValueError),
        (lambda x: x.var(1), np.exceptions.AxisError),
        (lambda x: x.cumsum(1), np.exceptions.AxisError),
        (lambda x: np.max(x, where=x > 0), ValueError),
        (lambda x: np.sum(x, where=x), TypeError),
        (lambda x: np.sum(x, where=np.ones((2, 4), bool)), ValueError),
        (lambda x: np.bincount(x - 1), ValueError),
        (lambda x: np.bincount(x / 2), TypeError),
        (lambda x: np.histogram(x, 0), ValueError),
        (lambda x: np.histogram(x, weights=[1, 2]), ValueError),
        (lambda x: np.linalg.norm(x, "fro"), ValueError),
        (lambda x: np.average(x, weights=[1, -1, 0, 0]), ZeroDivisionError),
    ],
)
def test_bad_calls_raise_on_every_rank(mesh, call, error):
    with pytest.raises(error) as caught:
        call(sw.arange(4, mesh, [Shard(0)]))
    assert isinstance(caught.value, sw.ShardwiseError)
