import numpy as np
import pytest

import shardwise as sw
from shardwise.testing import assert_close


@pytest.mark.ranks(3)
def test_a_difference_on_one_rank_fails_on_all():
    whole = np.array([1, np.nan, 3], np.float32)
    x = sw.shard_tensor(whole, sw.ProcessMesh([0, 2]), [sw.Shard(0)])
    assert_close(x, whole * np.float32(1 + 1e-6))
    assert_close(x, x)
    with pytest.raises(AssertionError, match="Mismatched elements: 1 / 3"):
        assert_close(x, whole + np.float32([0, 0, 0.01]))


@pytest.mark.parametrize(
    ("actual", "expected", "options"),
    [
        (np.float32(0.1), 0.1, {}),
        (np.ones(2, sw.bfloat16), [1.01, 1], {}),
        (np.ones(2, "f4"), np.ones(2), {"check_dtype": False}),
        (np.ones(2), np.full(2, 1.5), {"atol": 0.5}),
    ],
)
def test_close(actual, expected, options):
    assert_close(actual, expected, **options)
    with pytest.raises(AssertionError):
        assert_close(actual, np.add(expected, 1), **options)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (np.ones(2), np.ones(()), "shape"),
        (np.ones(2, "f4"), np.ones(2), "dtype"),
        (np.int64(2**60), np.int64(2**60 + 1), "not equal"),
        (np.complex64(1j), np.complex64(1.001j), "tolerance"),
    ],
)
def test_not_close(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(actual, expected)
