"""Operators on large tensors, whose memory is pooled and donated. That must never show in a value."""

import functools
import operator
import random
import weakref

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.errors import UsageError
from tests.support import assert_same, distribute, sample

pytestmark = pytest.mark.ranks(2)
SHAPE = (301, 257)
A, B = sample(SHAPE), sample(SHAPE, seed=1)


def spread(mesh, *arrays, placement=None):
    return [sw.shard_tensor(array, mesh, [placement or Shard(0)]) for array in arrays]


def assert_bits(tensor, expected):
    assert tensor.dtype == expected.dtype
    assert tensor.numpy(everywhere=True).tobytes() == expected.tobytes()


def ops_of(function):
    with sw.profile() as profile:
        function()
    return sorted(row.op for row in profile.rows)


def random_expression(rng, depth):
    if not depth:
        return rng.choice(["x", "y", "x", "y", "row"])
    left, right = (random_expression(rng, rng.randrange(depth)) for _ in range(2))
    number = rng.choice(["2", "0.3", "own", "wide", "held"])
    forms = [f"{left} {sign} {right}" for sign in "+-*/"]
    forms += [f"{number} * {left} {sign} {right}" for sign in "+-*"]
    forms += [f"{left} {sign} {right} * {number}" for sign in "+-"]
    forms += [f"abs({left}) + {right}", f"np.abs({left}) - {number}", f"({left} if own else {right})"]
    forms += [f"(kept := {left}) + kept * {number} - kept"]
    return f"({rng.choice(forms)})"


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_random_expressions_equal_numpys_bit_for_bit(mesh, dtype):
    rng = random.Random(0)
    arrays = {"x": sample(SHAPE, dtype), "y": sample(SHAPE, dtype, 1), "row": sample(SHAPE[1:], dtype, 2)}
    numbers = {"np": np, "own": dtype(3), "wide": np.float64(0.7)}
    arrays["held"] = np.array(5, dtype)
    for case in range(40):
        text = f"y = y + 0; y += {random_expression(rng, 2)} * own" if case % 4 == 0 else "y = y"
        text = f"result = {random_expression(rng, 4)}; x = x + 0; " + (text if dtype is not np.int64 else "")
        on = sw.ProcessMesh([0]) if case % 5 == 0 else mesh
        splits = {"x": Shard(0), "y": rng.choice([Shard(0), Shard(0), Shard(1), Replicate()])}
        given = {name: sw.shard_tensor(a, on, [splits.get(name, Replicate())]) for name, a in arrays.items()}
        ours, theirs = {**given, **numbers}, {**arrays, **numbers}
        with np.errstate(all="ignore"):
            exec(text, ours)
            exec(text, theirs)
        for name in {"result", "y", "kept"} & set(theirs):
            assert ours[name].dtype == theirs[name].dtype, text
            np.testing.assert_array_equal(ours[name].numpy(everywhere=True), theirs[name], text)
        for name, array in arrays.items():
            assert_bits(given[name], array)


def test_the_only_reference_is_not_taken_for_a_temporary(mesh):
    x, y = spread(mesh, A, B)
    boxed = np.empty(1, object)
    boxed[0] = x * y
    bound, bound_by_partial = (x * y).__add__, functools.partial(operator.add, x * y)
    named = x * y
    for _ in range(2):
        results = (boxed + 1)[0], (boxed[:] + 1)[0], bound(1), bound_by_partial(1), weakref.proxy(named) + 1
        for result in (*results, named + 1, *map((x * y).__add__, [1, 1])):
            assert_bits(result, A * B + 1)


def test_no_operand_is_used_up(mesh):
    def fma(a, b, c):
        return a * np.astype(b, float, copy=False) + c

    x, y = spread(mesh, A, B)
    assert_bits(fma(2.0, x, y), 2.0 * A + B)
    assert_bits(fma(x, y, y), A * B + B)
    boxed = np.empty(1, object)
    boxed[0] = x
    assert_bits(((boxed + 1) + np.arange(2))[1], A + 1 + 1)
    assert_bits(x, A)


def test_a_loop_over_rows_sees_its_own_writes(mesh):
    (x,) = spread(mesh, np.ones((3, 4)), placement=Shard(1))
    for index, row in enumerate(x):
        x[(index + 1) % 3] += row
    assert x.numpy()[:, 0].tolist() == [4, 2, 3]


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Partial()])
def test_unpacking_is_one_op_each_way_unless_the_axis_is_sharded(mesh, placement):
    array = sample((3, 5, 2))
    x = sw.shard_tensor(array, mesh, [placement], requires_grad=True)

    def step():
        q, k, v = x
        assert_same(k, array[1])
        with pytest.raises(UsageError, match="result of indexing"):
            q[0] = 0
        (q * v).sum().backward()

    ops = ops_of(step)
    assert ("slice" in ops, "unstack" in ops, "stack" in ops) == (
        (True, False, False) if placement == Shard(0) else (False, True, True)
    )
    assert_same(x.grad, np.stack([array[2], 0 * array[1], array[0]]))
    with pytest.raises(ValueError, match="too many values"):
        _, _ = x


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mapping", [[0, -1], [-1, 0], "partial"])
def test_large_expressions_on_empty_and_uneven_shards_and_partials(mesh, mapping):
    def expressions(x, y):
        total = y + 0
        for _ in range(2):
            total += 0.5 * x
            total -= np.diff(x, 2, prepend=0, append=0)
        first, second = x
        return total, y - 3 * x, x * y + x, first * second

    layout = sw.DistAttr(mesh, [-1, -1], [0]) if mapping == "partial" else sw.DistAttr(mesh, mapping)
    arrays = sample((2, 70001)), sample((2, 70001), seed=1)
    found = expressions(*(distribute(array, layout) for array in arrays))
    for tensor, expected in zip(found, expressions(*arrays), strict=True):
        assert_same(tensor, expected)
