"""Sorting, FFTs and factorizations: what they send. Their values are in the op table."""

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Shard
from shardwise.errors import FallbackWarning
from shardwise.ops import fallback
from tests.support import assert_same, distribute, sample, world_meshes

pytestmark = pytest.mark.filterwarnings("error")
ALONG_AN_AXIS = [np.sort, np.argsort, np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("function", ALONG_AN_AXIS)
def test_shards_stay_or_move_to_another_axis(mesh, function):
    a = sample((9, 6))
    x = sw.shard_tensor(a, mesh, [Shard(0)])
    with sw.comm_log() as log:
        rows, columns = function(x, axis=1), function(x, axis=0)
    assert (log.counts, log.bytes_received) == ({"all_to_all": 1}, 6 * 2 * 8)
    assert (list(rows.placements), list(columns.placements)) == ([Shard(0)], [Shard(1)])
    assert_same(rows, function(a, axis=1))
    assert_same(columns, function(a, axis=0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_transform_of_all_axes_transposes_once(mesh, axis):
    with sw.comm_log() as log:
        np.fft.fftn(sw.ones((4, 4, 4), mesh, [Shard(axis)]))
    assert log.counts == {"all_to_all": 1}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("function", "shape"),
    [(np.fft.fft, (1, 8)), (np.linalg.qr, (4, 4)), (np.linalg.inv, (4, 4))],
)
def test_a_gather_is_never_silent(mesh, monkeypatch, function, shape):
    x = sw.shard_tensor(sample(shape), mesh, [Shard(-1)])
    monkeypatch.setattr(fallback, "_warned", set())
    with pytest.warns(FallbackWarning, match=function.__name__):
        function(x)
    monkeypatch.setattr(fallback, "_limit", x.nbytes - 1)
    with pytest.raises(sw.ShardwiseError, match="over the limit"):
        function(x)
    function(sw.shard_tensor(sample(shape), mesh, [Partial()]))


@pytest.mark.ranks(2)
def test_sorting_nan_and_ties(mesh):
    a = np.array([[2, np.nan, -1, 2, -np.inf], [np.nan, 0, 0, np.nan, -3]], np.float32)
    for dtype in (np.float32, sw.bfloat16):
        x = sw.shard_tensor(a.astype(dtype), mesh, [Shard(1)])
        assert_same(np.sort(x), np.sort(a).astype(dtype))
        assert_same(np.argsort(x), np.argsort(a))


@pytest.mark.ranks(4)
def test_tall_qr_sends_only_triangles(mesh):
    a = sample((4001, 5))
    x = sw.shard_tensor(a, mesh, [Shard(0)])
    with sw.comm_log() as log:
        q, r = np.linalg.qr(x)
    assert log.bytes_received <= 5 * 5 * 5 * 8
    assert list(q.placements) == [Shard(0)]
    assert_same(q, np.linalg.qr(a).Q)
    assert_same(r, np.linalg.qr(a).R)


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize(
    "a",
    [
        np.zeros((7, 3)),
        np.ones((9, 4)),
        np.eye(8, 3),
        np.eye(8, 3)[::-1],
        np.vander(np.linspace(0, 1, 40), 20),
    ],
)
def test_q_is_orthonormal_whatever_the_matrix(a):
    for mesh in world_meshes():
        q, r = np.linalg.qr(distribute(a, sw.DistAttr(mesh, [list(range(mesh.ndim))[::-1], -1])))
        assert_same(q.T @ q, np.eye(a.shape[1]), 1e-13)
        assert_same(q @ r, a, 1e-13)
        assert not np.tril(r.numpy(), -1).any()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: np.sort(x, 2), np.exceptions.AxisError),
        (lambda x: np.sort(x, kind="bubble"), ValueError),
        (lambda x: np.fft.fft(x, 0), ValueError),
        (lambda x: np.fft.fft(x, norm="unit"), ValueError),
        (lambda x: np.fft.rfft(x + 1j), TypeError),
        (lambda x: np.linalg.qr(x[0]), np.linalg.LinAlgError),
        (lambda x: np.linalg.qr(x.astype("f2")), TypeError),
        (lambda x: np.linalg.inv(x[:2]), np.linalg.LinAlgError),
        (lambda x: np.linalg.solve(x, x), np.linalg.LinAlgError),
    ],
)
def test_errors_are_numpys(call, error):
    with pytest.raises(error):
        call(np.ones((3, 3)))
    with pytest.raises(error) as caught:
        call(sw.ones((3, 3), sw.init_mesh()))
    assert isinstance(caught.value, sw.ShardwiseError)
