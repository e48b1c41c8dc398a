"""Where a reduction that is still owed may be put off, and where it may not."""

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from tests.support import assert_same

pytestmark = pytest.mark.ranks(2)


def partial(terms, dtype=np.float64, op="sum"):
    term = np.array(terms[sw.rank()], dtype)
    return sw.from_local(term, sw.init_mesh(), [Partial(op)], shape=term.shape)


def test_linear_ops_pass_it_on_without_traffic():
    p, q = partial([[1, 2], [3, 4]]), partial([[5, 6], [7, 8]])
    with sw.comm_log() as log:
        result = np.concatenate([sw.add_n([-p, q * 3, p / 2 - q]), p @ np.eye(2)]).reshape(2, 2).T.sum(0)
    assert not log.events
    assert result.placements == [Partial()]
    assert_same(result, [47.0, 10])


def test_a_product_carries_one_operand_only():
    p, q = partial([[1, 2], [3, 4]]), partial([[5, 6], [7, 8]])
    assert_same(p * q, [48.0, 84])
    p = partial([[1, 2], [3, 4]])
    assert_same(p * p, [16.0, 36])
    p = partial([[1, 2], [3, 4]])
    assert_same(p @ p, 52.0)
    assert_same(12 / partial([[1, 2], [3, 4]]), [3.0, 2])


def test_a_residual_stream_never_turns_partial(mesh):
    stream = sw.ones((2,), mesh)
    assert (stream + partial([[1, 2], [3, 4]])).placements == [Replicate()]
    stream += partial([[1, 2], [3, 4]])
    assert stream.placements == [Replicate()]
    assert_same(stream, [5.0, 7])


def test_it_never_crosses_a_cast_that_rounds_or_wraps():
    assert_same(partial([0.6, 0.6]).astype(np.int64), 1)
    assert_same(partial([1e5, -1e5 + 1]).astype(np.float16), np.float16(1))
    assert_same(partial([1, -1], np.int64).astype(bool), False)
    assert_same(partial([100, 100], np.int8).astype(np.int64), -56)
    assert_same(partial([100, 100], np.int8) * 1.0, -56.0)
    assert_same(partial([[100], [100]], np.int8).sum(), -56)
    assert_same(partial([[True], [True]], bool).sum(), 1)
    assert_same(partial([1, 1], np.int64) // 2, 1)
    assert_same(partial([100, 100], np.int8) + partial([1, 1], np.int64), -54)


def test_other_kinds_are_not_taken_for_sums():
    assert_same(-partial([1, 5], op="max"), -5.0)
    assert_same(partial([1, 5], op="min") * -2, -2.0)
    assert_same(partial([2, 5], op="prod") * 2, 20.0)
    assert_same(partial([[1, 5], [5, 1]], op="max").sum(), 10.0)
    assert_same(partial([[1, 5], [5, 1]]).max(), 6.0)
    assert_same(partial([1, 5], op="max") + partial([5, 1], op="max"), 10.0)


def test_it_is_reduced_before_an_op_that_would_enlarge_it():
    with sw.comm_log() as log:
        assert_same(partial([[1], [2]]) * np.ones((100, 1)), np.full((100, 1), 3.0))
    assert log.bytes_received == 8


def test_becoming_partial_divides_nothing(mesh):
    x = sw.shard_tensor(np.array([7, 1]), mesh).reshard([Partial()])
    assert x.local.tolist() == [[7, 1], [0, 0]][sw.rank()]


def test_an_input_that_an_op_reduces_stays_reduced(mesh):
    p = partial([[1, 2], [3, 4]])
    with sw.comm_log() as log:
        p + sw.ones((2,), mesh, [Shard(0)])
        np.exp(p)
    assert (log.counts, p.placements) == ({"reduce_scatter": 1}, [Shard(0)])
    assert_same(p, [4.0, 6])
