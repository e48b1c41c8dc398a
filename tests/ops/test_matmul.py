"""Products: every shape of operand, the tuned kernels, and the fused weight gradient."""

import itertools
import random

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Shard
from tests.rules.reference import matmul, pull_back
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes

SHAPES = [
    ((3, 5), (5, 2)),
    ((5,), (5,)),
    ((5,), (5, 3)),
    ((3, 5), (5,)),
    ((5,), (2, 5, 3)),
    ((2, 3, 5), (5,)),
    ((3, 2, 5), (5, 3)),
    ((3, 5), (2, 5, 1)),
    ((2, 1, 3, 2), (3, 2, 3)),
    ((0, 2, 3), (3, 2)),
]


def stored(shape, transposed):
    return (*shape[:-2], *shape[:-3:-1]) if transposed else shape


def spread_at_random(array, rng, requires_grad=False):
    return distribute(array, rng.choice(list(all_layouts(world_meshes()[-1], array.ndim))), requires_grad)


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_values_and_gradients_for_all_transposes(shapes):
    rng = random.Random(0)
    for trans_x, trans_y in itertools.product((False, True), repeat=2):
        options = {"trans_x": trans_x, "trans_y": trans_y}
        arrays = [sample(stored(shapes[0], trans_x)), sample(stored(shapes[1], trans_y), seed=1)]
        (expected,) = matmul(*arrays, **options)
        weights = sample(expected.shape, seed=2)
        gradients = pull_back(lambda blocks, options=options: matmul(*blocks, **options), arrays, [weights])
        for _ in range(2):
            operands = [spread_at_random(array, rng, requires_grad=True) for array in arrays]
            result = sw.matmul(*operands, **options)
            result.backward(weights)
            assert_same(result, expected)
            for operand, gradient in zip(operands, gradients, strict=True):
                assert_same(operand.grad, gradient)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, sw.bfloat16], ids=str)
@pytest.mark.parametrize("trans_y", [False, True])
def test_large_products_and_their_accumulated_gradients(mesh, dtype, trans_y):
    # Whole numbers from -1 to 1 keep every sum exact, even in bfloat16.
    x, w, g = (np.sign(sample(shape).round()) for shape in ((3, 20, 96), (96, 100), (3, 20, 100)))
    for x_placement, w_placement in itertools.product((Shard(1), Shard(2)), (Shard(0), Shard(1))):
        left = sw.shard_tensor(x.astype(dtype), mesh, [x_placement])
        right = sw.shard_tensor(
            (w.T if trans_y else w).astype(dtype), mesh, [w_placement], requires_grad=True
        )
        for _ in range(2):
            result = sw.matmul(left, right, trans_y=trans_y)
            result.backward(g.astype(dtype))
        gradient = 2 * np.tensordot(x, g, ((0, 1), (0, 1)))
        assert_same(result, (x @ w).astype(dtype))
        assert_same(right.grad, (gradient.T if trans_y else gradient).astype(dtype))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("size", [5, 100])
@pytest.mark.parametrize("dtypes", ["??", "bb", "Bb", "if", "lF", "ef", "eb", "gd"])
def test_numpys_promotion_and_wrapping(mesh, dtypes, size):
    x, y = (sample((size, size), np.int64, seed=n).astype(dtype) for n, dtype in enumerate(dtypes))
    assert_same(sw.shard_tensor(x, mesh, [Shard(1)]) @ y, x @ y)
    assert_same(x @ sw.shard_tensor(y, mesh, [Shard(1)]), x @ y)


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("accumulates", [False, True])
def test_the_fused_gradient_changes_no_argument(has_bias, accumulates):
    rng = random.Random(0)
    x, dout, dweight, dbias = arrays = [sample(s) for s in ((2, 3, 5), (2, 3, 2), (5, 2), (2,))]
    for _ in range(8):
        given = [spread_at_random(array, rng) for array in arrays[: 4 if accumulates else 2]]
        weight, bias = sw.fused_linear_param_grad_add(*given, has_bias=has_bias)
        assert_same(weight, accumulates * dweight + x.reshape(6, 5).T @ dout.reshape(6, 2))
        if has_bias:
            assert_same(bias, accumulates * dbias + dout.sum((0, 1)))
        else:
            assert bias is None
        for tensor, array in zip(given, arrays, strict=False):
            assert_same(tensor, array)


@pytest.mark.ranks(2)
def test_the_fused_gradient_accumulates_over_a_sharded_batch_without_traffic(mesh):
    x = sw.ones((4099, 2), mesh, [Shard(0)], dtype=np.float16)
    totals = (None, None)
    with sw.comm_log() as log:
        for _ in range(3):
            totals = sw.fused_linear_param_grad_add(x, x, *totals, multi_precision=True)
    assert not log.events
    for total, shape in zip(totals, ((2, 2), (2,)), strict=True):
        assert total.placements == [Partial()]
        assert_same(total, np.full(shape, 3 * 4099, np.float32))
