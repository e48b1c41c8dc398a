"""Both loops of the packed product run on any processor, so no test waits for one that would choose them."""

import ctypes
import itertools
import mmap

import numpy as np
import pytest

import shardwise as sw
from shardwise.backend import buffers
from shardwise.kernels import blas
from shardwise.kernels.cpu import narrow_product, wide_product
from shardwise.kernels.cpu import packed as fused
from shardwise.kernels.reference import packed, products
from tests.kernels.test_products import forms
from tests.support import sample


@pytest.fixture(params=[wide_product, narrow_product], ids=["wide", "narrow"])
def calls(monkeypatch, request):
    """Chooses a loop, and lists its calls."""
    seen, module = [], request.param
    monkeypatch.setattr(blas, "has_wide_blas", lambda: module is wide_product)
    monkeypatch.setattr(blas, "has_narrow_blas", lambda: module is narrow_product)
    loop = module._multiply
    monkeypatch.setattr(module, "_multiply", lambda *arguments: seen.append(loop(*arguments)))
    return seen


def fenced(matrix):
    """A copy that ends where a forbidden page begins."""
    size = -(-matrix.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - matrix.nbytes : size].view(matrix.dtype).reshape(matrix.shape)
    copy[...] = matrix
    return copy


def test_every_edge_is_exact_and_nothing_past_it_is_touched(calls):
    rng = np.random.default_rng(0)
    sides = [2, 5, 6, 7, 8, 9, 16, 17, 33, 47, 48, 49, 63, 64, 65, 100]
    sides += [191, 192, 193, 256, 257, 385, 512, 513, 1030]
    longest = [(1536, 260, 130), (1537, 256, 129), (3100, 3, 17), (7, 8, 4096), (13, 5, 8200)]
    for m, k, n in [*rng.choice(sides, (150, 3)), *longest]:
        x, y, total = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((m, k), (k, n), (m, n)))
        for left, right in itertools.product((fenced(x), fenced(x.T).T), (fenced(y), fenced(y.T).T)):
            adds = bool(rng.integers(2))
            out = fenced(total if adds else total * np.nan)
            fused.packed_product(out, left, right, adds=adds)
            assert np.array_equal(out, x @ y + adds * total), (m, k, n)
    assert len(calls) == 4 * 155


def test_what_the_scratch_memory_held_does_not_matter(calls, monkeypatch):
    monkeypatch.setattr(buffers, "empty", lambda shape, dtype: np.full(shape, np.nan, dtype))
    x, y = sample((50, 201), np.float32), sample((201, 35), np.float32, seed=1)
    found = fused.packed_product(np.empty((50, 35), np.float32), x, y, adds=False)
    np.testing.assert_allclose(found, x.astype(float) @ y, atol=1e-4)


def test_the_choice_of_the_loop_knows_its_tile():
    assert packed.WIDE_TILE_COLUMNS == wide_product.COLUMNS


@pytest.mark.parametrize(
    ("shape", "loops"),
    [
        ((401, 399, 427), "wide"),
        ((128, 20_000, 128), "wide"),
        ((512, 511, 512), "wide"),
        ((255, 1024, 1024), "wide"),
        ((512, 512, 512), "wide narrow"),
        ((256, 2048, 256), "wide narrow"),
        ((4096, 16, 2048), "narrow"),
        ((4096, 15, 4096), ""),
        ((2000, 2000, 2000), ""),
    ],
)
def test_the_bounds_of_each_loop(calls, shape, loops):
    x, y = np.empty(shape[:2], np.float32), np.empty(shape[1:], np.float32)
    assert packed.is_packed(x, y) == (("wide" if blas.has_wide_blas() else "narrow") in loops)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-4), (sw.bfloat16, 1e-2)])
def test_all_strides_give_the_same_bits(calls, dtype, tolerance):
    x, y = sample((521, 519), dtype), sample((519, 571), dtype, seed=1)
    x[-1, -1], y[0, 2] = np.inf, np.nan
    lefts, rights = ([*forms(m), np.pad(m, 3)[3:-3, 3:-3], np.pad(m.T, 3)[3:-3, 3:-3].T] for m in (x, y))
    first, *others = (products.matmul(*pair) for pair in itertools.product(lefts, rights))
    assert len(calls) == 36 and first.dtype == dtype
    expected = x.astype(float) @ y.astype(float)
    np.testing.assert_allclose(first.astype(float), expected, rtol=tolerance, atol=tolerance)
    assert all(np.array_equal(first.astype(float), other.astype(float), equal_nan=True) for other in others)


@pytest.mark.ranks(3)
def test_uneven_empty_and_partial_shards(mesh, calls):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((803, 602), (602, 946)))
    whole, rows, columns = sw.Replicate(), sw.Shard(0), sw.Shard(1)
    for left, right in ((rows, whole), (whole, columns), (columns, rows)):
        found = sw.shard_tensor(x, mesh, [left]) @ sw.shard_tensor(y, mesh, [right])
        assert np.array_equal(found.numpy(), x @ y)
    assert len(calls) == 3

    factor = sw.shard_tensor(y, mesh, [whole])
    terms = sw.from_local(x * (sw.rank() + 1), mesh, [sw.Partial()], shape=x.shape)
    assert np.array_equal((terms @ factor).numpy(), 6 * x @ y) and len(calls) == 4

    pair = np.stack([x, -x])
    found = sw.shard_tensor(pair, mesh, [rows]) @ factor
    assert np.array_equal(found.numpy(), pair @ y) and len(calls) == 4 + (sw.rank() < 2)


def test_a_broadcast_factor(calls):
    row, y = sample((519,), np.float32), sample((519, 571), np.float32, seed=1)
    for x in (np.broadcast_to(row, (521, 519)), np.broadcast_to(row[:, None], (519, 519))):
        np.testing.assert_allclose(products.matmul(x, y), x.astype(float) @ y, atol=3e-4)
    assert len(calls) == 2


def test_a_product_is_added_in_place(calls):
    x, y = sample((65, 1027), np.float32), sample((65, 1021), np.float32, seed=1)
    total = np.ones((1027, 1021), np.float32)
    assert products.add_product(total, x, y) is total and len(calls) == 1
    np.testing.assert_allclose(total, 1 + x.T.astype(float) @ y, atol=5e-5)


@pytest.mark.ranks(3)
def test_a_gradient_is_added_on_uneven_empty_and_partial_shards(mesh, calls):
    rng = np.random.default_rng(0)
    shapes = (2, 65, 1027), (2, 65, 1021), (1027, 1021)
    x, dout, total = (rng.integers(-9, 10, shape).astype(np.float32) for shape in shapes)
    # The last rank has no batch, and so nothing to add to its term.
    factors = [sw.shard_tensor(factor, mesh, [sw.Shard(0)]) for factor in (x, dout)]
    terms = sw.from_local(total * (sw.rank() + 1), mesh, [sw.Partial()], shape=total.shape)
    found, _ = sw.fused_linear_param_grad_add(*factors, terms, has_bias=False)
    assert np.array_equal(found.numpy(), 6 * total + np.tensordot(x, dout, ((0, 1), (0, 1))))
    assert len(calls) == (sw.rank() < 2)


def test_a_long_sum_is_as_accurate_as_the_plain_kernel(calls):
    x, y = (np.random.default_rng(0).random(shape, np.float32) for shape in ((256, 20_000), (20_000, 256)))
    exact = x.astype(float) @ y.astype(float)
    ours, plain = (np.abs(found / exact - 1).max() for found in (products.matmul(x, y), x @ y))
    assert calls and ours < max(2 * plain, 8 * np.finfo(np.float32).eps)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((256, 256, 256), np.float32),
        ((31, 1500, 1500), np.float32),
        ((1100, 1100, wide_product.COLUMNS + 1), np.float32),
        ((512, 512, 512), np.float64),
    ],
)
def test_other_products_go_to_blas(calls, shape, dtype):
    x, y = sample(shape[:2], dtype), sample(shape[1:], dtype, seed=1)
    assert np.array_equal(products.matmul(x, y), x @ y) and not calls
