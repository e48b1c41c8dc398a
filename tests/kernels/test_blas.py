"""Large products. Where the extra `[mkl]` is installed, as in `make test-newest`, they go to MKL."""

import itertools
import sys

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.kernels import blas
from shardwise.kernels.reference import products
from tests.kernels.test_products import forms
from tests.launch.jobs import run
from tests.support import assert_same, distribute, sample

THREADS_OF_MKL = """
import shardwise as sw
from shardwise.kernels import blas

x = sw.ones((300, 300), sw.init_mesh())
assert (x @ (x + 1)).numpy().min() == 600
print(blas.load_mkl().MKL_Get_Max_Threads())
"""


@pytest.fixture(autouse=True)
def all_products_are_large(monkeypatch):
    monkeypatch.setattr(blas, "MKL_FROM_MULTIPLICATIONS", 1)
    monkeypatch.setattr(products, "_SMALL", 0)


@pytest.fixture
def mkl():
    return blas.load_mkl() or pytest.skip("needs the extra [mkl] and an Intel processor")


def shifted(array, offset):
    """A copy that starts so many bytes past an aligned address."""
    memory = np.empty(array.nbytes + 128, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + offset)
    copy[...] = array
    return copy


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("adds", [False, True])
def test_any_strides_and_nothing_past_the_result(dtype, adds):
    x, y = sample((37, 21), dtype), sample((21, 45), dtype, seed=1)
    windows = np.lib.stride_tricks.sliding_window_view(sample(57, dtype), 21)
    lefts = [*forms(x), np.pad(x, 3)[3:-3, 3:-3], shifted(x, 1), windows, np.broadcast_to(x[0], x.shape)]
    for left, right in itertools.product(lefts, forms(y)):
        framed = np.ones((39, 45), dtype)
        framed[1:-1] = 2 if adds else np.nan
        blas.gemm(framed[1:-1], left, right, adds=adds)
        expected = np.pad(left @ right + 2 * adds, ((1, 1), (0, 0)), constant_values=1)
        np.testing.assert_allclose(framed, expected, atol=200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(67, 301, 93), (3, 2000, 5), (400, 9, 130)])
def test_alignment_changes_no_bit(dtype, rows, depth, columns):
    blocks = [sample(shape, dtype) for shape in ((rows, columns), (rows, depth), (depth, columns))]
    offsets = itertools.product((0, 8, 40), repeat=3)
    assert len({blas.gemm(*map(shifted, blocks, by)).tobytes() for by in offsets}) == 1


def test_a_matrix_times_its_transpose_is_numpys_symmetric_one():
    x = sample((70, 300), np.float32)
    assert products.matmul(x, x, trans_y=True).tobytes() == (x @ x.T).tobytes()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("rows", [2, 20])
def test_uneven_empty_and_partial_shards(mesh, rows):
    x, w = sample((rows, 13), np.float32), sample((13, 11), np.float32, seed=1)
    for pair in itertools.product([Shard(0), Shard(1), Partial()], [Shard(0), Shard(1), Replicate()]):
        layouts = (sw.shard_tensor(a, mesh, [p]).dist_attr for a, p in zip((x, w), pair, strict=True))
        left, right = map(distribute, (x, w), layouts)
        assert_same(left @ right, x @ w)


def test_mkl_computes_the_product_and_its_thread_count_changes_no_bit(mkl, monkeypatch):
    x, y, found = sample((40, 9000), np.float32), sample((9000, 50), np.float32, seed=1), set()
    monkeypatch.setattr(np, "matmul", None)
    for threads in (1, 2):
        before = mkl.MKL_Set_Num_Threads_Local(threads)
        found.add(products.matmul(x, y).tobytes())
        mkl.MKL_Set_Num_Threads_Local(before)
    assert len(found) == 1


@pytest.mark.parametrize("variable", ["OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"])
def test_mkl_keeps_to_the_thread_limit(mkl, variable):
    assert run([sys.executable, "-c", THREADS_OF_MKL], **{variable: "1"}) == (0, "1\n")


def test_other_makers_processors_keep_numpys_blas(monkeypatch):
    monkeypatch.setattr(blas, "_processor_words", lambda: {"AuthenticAMD", "avx2"})
    assert blas.load_mkl.__wrapped__() is None
