import itertools
import operator
import warnings

import numpy as np
import pytest
from scipy import special

import shardwise as sw
from shardwise.ops.elementwise.gradients import NUMPY, gradient_table
from tests.support import assert_same

DTYPES = [bool, "i1", "u1", "i8", "u8", "f2", "f4", "f8", "c8"]


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (lambda x: x**0, 0, 0),
        (lambda x: x**1, 0, 1),
        (lambda x: x**3, 0, 0),
        (lambda x: x ** np.array([0], "u1"), 0, 0),
        (lambda x: 0.0**x, 2, 0),
        (abs, 0, 0),
        (lambda x: np.maximum(x, 1), 1, 0.5),
        (lambda x: np.minimum(x, x), 1, 1),
        (lambda x: np.fmax(x, np.nan), 1, 1),
        (lambda x: np.hypot(x, 0), 0, 0),
        (lambda x: np.arctan2(x, x), 0, 0),
        (lambda x: np.logaddexp(x, -np.inf), 3, 1),
        (lambda x: np.clip(x, 0, 1), 1, 1),
        (lambda x: np.sqrt(np.maximum(x, 0)), -1, 0),
        (lambda x: np.log(x, out=np.zeros_like(x), where=x > 0), 0, 0),
        (special.expit, -800, 0),
        (special.log_ndtr, -1e4, 1e4),
        (lambda x: special.xlogy(0, x), 0, 0),
    ],
)
def test_gradients_at_awkward_points(mesh, function, at, expected):
    x = sw.shard_tensor(np.array([at], "f4"), mesh, requires_grad=True)
    with np.errstate(divide="ignore"):
        function(x).sum().backward()
    assert_same(x.grad, np.array([expected], "f4"))


def test_every_numpy_ufunc_from_floats_to_floats_has_a_gradient():
    ufuncs = [value for value in vars(np).values() if isinstance(value, np.ufunc) and not value.signature]
    floats = {u.__name__ for u in ufuncs if any(loop[0] == "d" and "->d" in loop for loop in u.types)}
    assert floats == set(NUMPY)
    assert all(getattr(special, name).__name__ == name for name in gradient_table(special.erf))


def test_a_missing_gradient_raises(mesh):
    x = sw.shard_tensor([0.5], mesh, requires_grad=True)
    for y in (special.jv(x, 2.0), special.ellipk(x)):
        with pytest.raises(sw.ShardwiseError, match="has no gradient"):
            y.backward()


@pytest.mark.parametrize(
    "function",
    [operator.add, operator.sub, operator.truediv, operator.pow, operator.lt, operator.iadd, operator.ipow],
)
def test_promotion_is_numpys(mesh, function):
    others = [
        True,
        2,
        -1,
        0.5,
        2.0,
        1j,
        np.float32(2),
        np.int8(2),
        *(np.array([1, 2], dtype) for dtype in DTYPES),
    ]
    for dtype, other in itertools.product(DTYPES, others):
        array = np.array([1, 3], dtype)
        x = sw.shard_tensor(array, mesh)
        try:
            expected = function(array, other)
        except (TypeError, ValueError, OverflowError):
            with pytest.raises((TypeError, ValueError, OverflowError)):
                function(x, other)
        else:
            assert (dtype, other, function(x, other).dtype) == (dtype, other, expected.dtype)


def test_where_leaves_elements_alone(mesh):
    x = sw.shard_tensor([0, 2, -1], mesh)
    with warnings.catch_warnings(action="error"):
        assert np.divide(1, x, out=np.full_like(x, 9, float), where=x != 0).tolist() == [9, 0.5, -1]
        assert np.power(2, x, where=x >= 0).tolist() == [1, 4, 0]


def test_casting_is_checked(mesh):
    x = sw.shard_tensor([1.5], mesh)
    for call in (lambda: np.add(x, 1, dtype=int), lambda: x.astype("f4", casting="safe")):
        with pytest.raises(sw.ShardwiseError, match="cast"):
            call()
    assert np.add(x, 1, dtype=int, casting="unsafe").tolist() == [2]
