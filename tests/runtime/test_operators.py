"""Operators on large tensors reuse and skip temporaries. That must never show in a value."""

import functools
import operator
import random
import warnings
import weakref

import numba  # noqa: F401  (with it loaded, the one-pass kernel is taken at once)
import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.errors import UsageError
from shardwise.kernels.cpu import scaled as fused
from shardwise.kernels.reference import scaled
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


def test_a_temporary_lends_its_memory(mesh, monkeypatch):
    x, y = spread(mesh, A, B)
    leased, empty = [], sw.comm.buffers.empty
    monkeypatch.setattr(sw.comm.buffers, "empty", lambda *a: leased.append(a) or empty(*a))
    result = 1 / (np.exp(x) * y - x + 3)
    assert len(leased) == 1
    assert_same(result, 1 / (np.exp(A) * B - A + 3))


@pytest.mark.parametrize("factor", [2, 0.3, np.float64(0.3), "tensor"])
def test_a_scaled_term_is_added_in_one_op(mesh, factor):
    x, y = spread(mesh, A, B)
    a, number = (sw.full((), 0.3, mesh), 0.3) if factor == "tensor" else (factor, factor)
    for expression in (lambda: y + a * x, lambda: x * a + y, lambda: y - a * x):
        assert ops_of(expression) == ["add_scaled"]
    where = y.local.ctypes.data
    y += a * x
    y += a * x
    y -= x * a
    assert y.local.ctypes.data == where
    assert_bits(y, B + number * A + number * A - A * number)


def test_a_product_that_no_sum_follows_is_computed_at_once(mesh):
    (x,) = spread(mesh, A)
    assert ops_of(lambda: 2 * x) == ops_of(lambda: [2 * x, 1 + 1]) == ["multiply"]
    assert ops_of(lambda: np.diff(x, 2, prepend=0, append=0)) == ["diff"]


def test_a_scaled_term_keeps_the_value_it_had(mesh):
    x, y = spread(mesh, A, B)

    def change():
        nonlocal x
        x += 1
        return y

    class Keeper:
        def __radd__(self, other):
            return other

        __add__ = __radd__

    result = 2 * x + change()
    kept = Keeper() + 3 * x
    change()
    assert_bits(result, 2 * A + B)
    assert_bits(kept, 3 * (A + 1))
    assert type(kept) is sw.DistTensor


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


def test_a_temporary_that_an_array_of_objects_uses_twice_is_an_error(mesh):
    boxed = np.empty(1, object)
    (boxed[0],) = spread(mesh, A)
    with pytest.raises(UsageError, match="a name"):
        (boxed + 1) + np.arange(2)


def test_gradients_and_traffic_are_those_of_named_steps(mesh):
    def run(expression):
        x = distribute(A, sw.DistAttr(mesh, [-1, -1], [0]), requires_grad=True)
        y = sw.shard_tensor(B, mesh, [Shard(1)], requires_grad=True)
        with sw.comm_log() as log:
            result = expression(x, y)
            result.sum().backward()
        return [result, x.grad, y.grad], [(event.kind, event.bytes_received) for event in log.events]

    def named(x, y):
        steps = functools.reduce(operator.add, [operator.mul(2, x), np.exp(y), 1])
        return operator.sub(operator.mul(steps, y), operator.mul(3, y))

    (found, sent), (expected, planned) = run(lambda x, y: (2 * x + np.exp(y) + 1) * y - 3 * y), run(named)
    assert sent == planned
    for ours, theirs in zip(found, expected, strict=True):
        assert_bits(ours, theirs.numpy())
    (p,) = spread(mesh, A, placement=Partial())
    assert (p + 2 * p).placements == (Partial(),)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("at", [0, 40, 70, 130])
def test_the_one_pass_kernel_rounds_and_warns_as_numpy_does(dtype, at):
    def outcome(kernel, target, **errors):
        blocks = [sample((131,), dtype), sample((131,), dtype, 1), np.empty(131, dtype)]
        blocks[1][at] = np.finfo(dtype).max
        with warnings.catch_warnings(record=True, action="always") as caught, np.errstate(**errors):
            result = kernel(*blocks[:2], dtype(3.3), out=blocks[target])
        return result is NotImplemented or result.tobytes(), [str(warning.message) for warning in caught]

    for target in range(3):
        expected = outcome(scaled.add_scaled.__wrapped__, target)
        assert outcome(fused.add_scaled, target) == expected and "overflow" in expected[1][0]
    with pytest.raises(FloatingPointError):
        outcome(fused.add_scaled, 0, over="raise")
    assert outcome(fused.add_scaled, 0, under="raise") == (True, [])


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


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_compiled_function_folds_scalings_too(mesh, dtype):
    def update(x, y, a, wide):
        shared = 3 * y
        return y - a * x, x * 0.3 + y, x - 2 * x, 0.5 * x - y, (x + shared) * shared, y + wide * x, y + x * y

    arrays = A.astype(dtype), B.astype(dtype), np.array(0.7, dtype), np.array(0.7, np.longdouble)
    step = sw.compile(update)
    tensors = [*spread(mesh, *arrays[:2]), *spread(mesh, *arrays[2:], placement=Replicate())]
    for _ in range(2):
        for found, expected in zip(step(*tensors), update(*arrays), strict=True):
            assert found.dtype == expected.dtype
            np.testing.assert_array_equal(found.numpy(), expected)
    assert step.program.op_counts["add_scaled"] == 3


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
