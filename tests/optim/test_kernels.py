"""The compiled updates against the plain ones."""

import numpy as np
import pytest

import shardwise as sw
from shardwise.kernels.reference import optimizer as plain
from tests.support import sample

SHAPE = (331, 101)


@pytest.mark.parametrize("dtype", [np.float32, sw.bfloat16])
@pytest.mark.parametrize(
    ("rule", "states", "count"), [(plain.sgd, 0, 5), (plain.sgd, 1, 5), (plain.adamw, 2, 6)]
)
def test_updates_agree(rule, states, count, dtype):
    results = []
    for update, applied in [(plain.update, rule), (plain.update.__wrapped__, rule.__wrapped__)]:
        param, grad = sample(SHAPE, dtype), sample(SHAPE, np.float32, 1)
        remainder = None if dtype is np.float32 else sample(SHAPE, np.float32, 2) / 1000
        state = [sample(SHAPE, np.float32, 3 + index) ** 2 for index in range(states)]
        update(param, grad, np.linspace(0.9, 0.1, count, dtype=np.float32), remainder, *state, rule=applied)
        assert remainder is None or (np.abs(remainder) <= np.abs(param.astype(np.float32)) / 256).all()
        results.append([param if remainder is None else param + remainder, *state])
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6)


def test_sum_of_squares_agrees():
    x = sample(SHAPE, np.float32)
    assert plain.sum_of_squares(x) == pytest.approx((x.astype(float) ** 2).sum(), rel=1e-7)
