"""A tensor's namespace, devices and DLPack."""

import numpy as np
import pytest

import shardwise as sw
import shardwise.numpy as snp
from shardwise import Replicate, Shard
from shardwise.comm.settings import settings
from tests.support import assert_same, sample

pytestmark = [pytest.mark.ranks(3), pytest.mark.filterwarnings("error")]
A = sample((7, 3), int)


@pytest.fixture
def x(mesh):
    return sw.shard_tensor(A, mesh, [Shard(0)])


@pytest.mark.parametrize(
    "make",
    [
        lambda xp: xp.zeros((30, 2)),
        lambda xp: xp.ones(50, dtype=xp.int16, device="cpu"),
        lambda xp: xp.full((30, 2), 7),
        lambda xp: xp.arange(60),
        lambda xp: xp.arange(9, 1, -0.25, dtype=xp.float32),
        lambda xp: xp.linspace(0, 1, 30, endpoint=False),
        lambda xp: xp.eye(30, 2, k=-1),
        lambda xp: xp.asarray([[1, 2]] * 30, dtype=xp.float32),
        lambda xp: xp.from_dlpack(np.arange(30.0)),
        lambda xp: xp.fft.rfftfreq(60, d=0.5),
        lambda xp: xp.astype(xp.ones_like(xp.arange(30), device="cpu"), xp.float32, device="cpu"),
    ],
)
def test_new_arrays_are_split_if_large(x, make, monkeypatch):
    xp = x.__array_namespace__()
    assert make(xp).placements == (Replicate(),)
    monkeypatch.setattr(settings, "distribute_from", 100)
    assert make(xp).placements == (Shard(0),)
    assert_same(make(xp), make(np))


def test_new_arrays_lie_on_the_tensors_mesh():
    x = sw.shard_tensor(A, sw.ProcessMesh([2, 1]), [Shard(0)])
    xp = x.__array_namespace__()
    assert xp is (x + 1).__array_namespace__(api_version="2023.12")
    assert_same(x + xp.ones(3), A + np.ones(3))


def test_asarray_sends_nothing_and_copies_as_asked(x):
    xp = x.__array_namespace__()
    with sw.comm_log() as log:
        same, twin, pair = xp.asarray(x, copy=False), xp.asarray(x, copy=True), xp.asarray([x, A], float)
    assert same is x and twin is not x and not log.events
    assert_same(pair, np.asarray([A, A], float))
    assert xp.asarray(["a", "b"]).tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="without a copy"):
        xp.asarray(x, dtype=xp.float32, copy=False)


def test_results_stay_split(x):
    xp = x.__array_namespace__()
    assert xp.repeat(x, 2, axis=0).placements == xp.linalg.cross(x, x).placements == (Shard(0),)


def test_descending_order_is_stable(x):
    xp = x.__array_namespace__()
    assert_same(xp.sort(x, axis=0, descending=True), -np.sort(-A, 0))
    assert_same(xp.argsort(x % 2, axis=0, descending=True), np.argsort(-(A % 2), 0, stable=True))


def test_questions_about_devices_and_dtypes(x):
    xp = x.__array_namespace__()
    info = xp.__array_namespace_info__()
    assert x.to_device(info.default_device()).device in info.devices()
    assert info.dtypes(device=x.device, kind="real floating") == {
        "float32": xp.float32,
        "float64": xp.float64,
    }
    assert (xp.iinfo(x).bits, xp.finfo(x / 2).bits, xp.result_type(x, xp.float32)) == (64, 64, xp.float64)
    with pytest.raises(ValueError, match="'cpu' or 'cuda'"):
        xp.zeros(3, device="tpu")
    with pytest.raises(ValueError, match="versions go up to"):
        x.__array_namespace__(api_version="2099.12")


def test_dlpack_gives_a_copy_of_the_whole_or_a_view_of_the_block(x):
    np.testing.assert_array_equal(np.from_dlpack(x), A)
    np.testing.assert_array_equal(np.from_dlpack(snp.asarray(x).T), A.T)
    assert x.__dlpack_device__() == A.__dlpack_device__()
    assert np.shares_memory(np.from_dlpack(x.local), x.local)
    with pytest.raises(BufferError, match="this rank's block"):
        np.from_dlpack(x, copy=False)
