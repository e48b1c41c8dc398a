import itertools

import numpy as np
import pytest

import shardwise as sw
from shardwise.kernels.reference import products, vectors
from tests.support import sample


def forms(array):
    """One value in several memory orders."""
    spaced = np.repeat(array, 2, axis=-1)[..., ::2]
    return [array, np.asfortranarray(array), spaced, array[::-1].copy()[::-1]]


@pytest.mark.parametrize("left", [(70,), (1, 70), (1, 1, 70), (5, 70), (3, 2, 70), (0, 70)])
@pytest.mark.parametrize("right", [(70, 61), (3, 70, 61), (1, 70, 61)])
def test_matmul_of_any_strides(left, right):
    for dtype, tolerance in ((np.float32, 1e-5), (sw.bfloat16, 1e-2)):
        x, y = sample(left, dtype), sample(right, dtype, seed=1)
        expected = x.astype(float) @ y.astype(float)
        for pair in itertools.product(forms(x), forms(y)):
            found = products.matmul(*pair)
            assert (found.shape, found.dtype) == (expected.shape, dtype)
            np.testing.assert_allclose(found.astype(float), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128, np.int64])
def test_add_product_works_in_place(dtype):
    x, y = sample((5, 70), dtype), sample((5, 61), dtype, seed=1)
    for pair in itertools.product(forms(x), forms(y)):
        total = np.ones((70, 61), dtype)
        assert products.add_product(total, *pair) is total
        np.testing.assert_allclose(total, 1 + x.T @ y, atol=1e-5)


@pytest.mark.parametrize("shape", [(515, 521), (64, 4098), (4097, 65)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-4), (sw.bfloat16, 1e-2), (np.int32, 0)])
def test_a_vector_times_a_large_matrix(monkeypatch, shape, dtype, tolerance):
    monkeypatch.setattr(vectors, "thread_count", lambda: 1)
    matrix, left, right = sample(shape, dtype), sample((1, 1, shape[0]), dtype), sample(shape[1:], dtype)
    if tolerance:
        matrix[-1, -1], matrix[1, 2] = np.inf, np.nan
    for form in forms(matrix):
        for x, y in ((left, form), (form, right)):
            assert products.is_streamed(left, form) == bool(tolerance)
            found, expected = products.matmul(x, y), x.astype(float) @ y.astype(float)
            assert (found.shape, found.dtype) == (expected.shape, dtype)
            np.testing.assert_allclose(found.astype(float), expected, rtol=tolerance, atol=tolerance)
