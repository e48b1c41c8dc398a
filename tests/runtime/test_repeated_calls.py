"""A call that has run before takes shortcuts. They must notice all that has changed since."""

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Shard
from shardwise.errors import UsageError
from tests.support import assert_same, sample

pytestmark = pytest.mark.ranks(2, 3)
A, B = sample((401, 257)), sample((401, 257), seed=1)


def rows(x):
    return np.diff(x, 2, 0, prepend=0, append=0)


def warmed(function, *tensors):
    for _ in range(3):
        function(*tensors)
    return tensors


def test_every_transfer_is_logged_and_profiled(mesh):
    (x,) = warmed(lambda x: float(np.vdot(x, rows(x))), sw.shard_tensor(A, mesh, [Shard(0)]))
    with sw.comm_log() as log:
        float(np.vdot(x, rows(x)))
    assert [(event.op, event.kind) for event in log.events] == [
        ("diff", "all_to_all"),
        ("numpy", "all_reduce"),
    ]
    assert all("test_repeated_calls.py" in event.source for event in log.events)
    with sw.profile() as profile:
        np.vdot(x, rows(x))
    assert {row.op for row in profile.rows if row.compute} == {"diff", "einsum"}


def test_no_implicit_comm_still_refuses(mesh):
    x, y = warmed(np.vdot, sw.shard_tensor(A, mesh, [Shard(0)]), sw.shard_tensor(B, mesh, [Shard(1)]))
    warmed(rows, x)
    for call in (lambda: rows(x), lambda: np.vdot(x, y)):
        with sw.no_implicit_comm(), pytest.raises(UsageError, match="would communicate"):
            call()


@pytest.mark.parametrize("axis", [0, 1])
def test_gradients_are_recorded_and_steps_traced(mesh, axis):
    def energy(x, y):
        return np.vdot(y, y + rows(x))

    x, y = warmed(energy, *(sw.shard_tensor(array, mesh, [Shard(axis)]) for array in (A, B)))
    step = sw.compile(energy)
    assert_same(step(x, y), energy(A, B))
    assert_same(step(y, x), energy(B, A))
    x.requires_grad = True
    energy(x, y).backward()
    assert_same(x.grad, rows(B))


def test_a_partial_operand_is_reduced_in_place_each_time(mesh):
    for _ in range(3):
        x = sw.shard_tensor(A, mesh, [Partial()])
        assert_same(np.vdot(x, x), np.vdot(A, A))
        assert not x.dist_attr.partial


def test_blocks_may_have_other_strides_than_before(mesh):
    dense, transposed = sw.shard_tensor(A, mesh, [Shard(0)]), sw.shard_tensor(A.T, mesh, [Shard(1)]).T
    assert not transposed.local.flags.c_contiguous
    total, expected = sw.zeros(A.shape, mesh, [Shard(0)]), np.zeros(A.shape)
    for x in (dense, dense, dense, transposed, dense):
        total += 0.3 * x
        total -= np.diff(x, 2, prepend=0, append=0)
        expected = expected + 0.3 * A - np.diff(A, 2, prepend=0, append=0)
        np.testing.assert_array_equal(rows(x).numpy(), rows(A))
        assert_same(np.vdot(x, total), np.vdot(A, expected))
    np.testing.assert_array_equal(total.numpy(), expected)


def test_an_underflow_raises_once_numpy_is_told_to(mesh):
    def add(total, x):
        total += 1e-300 * x

    total, x = warmed(add, *(sw.shard_tensor(array, mesh, [Shard(0)]) for array in (B, A * 1e-300)))
    with np.errstate(under="raise"), pytest.raises(FloatingPointError):
        add(total, x)
