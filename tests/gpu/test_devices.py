"""Getting tensors onto a GPU and off it, and what is said where that cannot be."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI

import shardwise as sw
from shardwise import Shard
from shardwise.runtime import dispatch
from tests.support import assert_same, sample

WAYS_ONTO_A_GPU = {
    "shard_tensor": lambda mesh, dtype: sw.shard_tensor(np.ones(3, dtype), mesh, device="cuda"),
    "from one rank": lambda mesh, dtype: sw.shard_tensor(np.ones(3, dtype), mesh, src=0, device="cuda"),
    "to": lambda mesh, dtype: sw.ones(3, mesh, dtype=dtype).to("cuda"),
    "zeros": lambda mesh, dtype: sw.zeros(3, mesh, dtype=dtype, device="cuda"),
    "arange": lambda mesh, dtype: sw.arange(3, mesh, dtype=dtype, device="cuda"),
    "random": lambda mesh, dtype: sw.random.default_rng(0).normal(3, mesh, dtype=dtype, device="cuda"),
}


@pytest.mark.parametrize("way", WAYS_ONTO_A_GPU)
def test_what_is_missing_is_named(pretend, monkeypatch, mesh, way):
    def refused(dtype, complaint):
        monkeypatch.setattr(dispatch, "_calls", {})
        with pytest.raises(sw.ShardwiseError, match=complaint):
            WAYS_ONTO_A_GPU[way](mesh, dtype)

    pretend(version="13.6.0")
    refused(sw.bfloat16, "needs CuPy 14")
    refused(np.longdouble, "GPUs have no")
    pretend(count=0)
    refused(float, "CuPy finds none.*CUDA_VISIBLE_DEVICES")
    monkeypatch.setitem(sys.modules, "cupy", None)
    refused(float, r"needs CuPy.*\[cuda12\]")


@pytest.mark.ranks(2)
def test_cupy_arrays_stay_on_the_device(cupy, mesh):
    whole = sample((5, 3))
    x = sw.shard_tensor(cupy.asarray(whole), mesh, [Shard(0)])
    rebalanced = sw.from_local(cupy.asarray(whole[1:] if sw.rank() else whole[:1]), mesh, [Shard(0)])
    for tensor in (x, rebalanced, x + cupy.zeros(3), x + np.zeros(3)):
        assert tensor.device == "cuda" and isinstance(tensor.local, cupy.ndarray)
        assert_same(tensor, whole)


def test_other_tensors_do_not_see_an_edit(cupy, mesh):
    x = sw.zeros(3, mesh, device="cuda")
    y = x.detach()
    with x.edit_local() as block:
        block += 1
    assert (x.numpy().tolist(), y.numpy().tolist()) == ([1] * 3, [0] * 3)


def test_devices_do_not_mix(cupy, mesh):
    host = sw.ones(3, mesh)
    for other in (host.to("cuda"), cupy.ones(3)):
        with pytest.raises(sw.ShardwiseError, match=r"cuda.*x\.to\(device\)"):
            host + other


def test_gradients_cross_devices(cupy, mesh):
    x = sw.shard_tensor(np.arange(3.0), mesh, requires_grad=True)
    (x.to("cuda") ** 2).sum().backward()
    assert x.grad.device == "cpu"
    assert_same(x.grad, 2 * np.arange(3.0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrong", [-1, 11])
def test_a_wrong_id_raises_before_any_value_is_read(cupy, mesh, wrong):
    table = sw.ones((11, 8), mesh, [Shard(0)], device="cuda")
    with pytest.raises(IndexError, match=f"id {wrong} is out of range for the 11 rows"):
        sw.embedding(np.array([3, wrong]), table).sum().item()
    with pytest.raises(IndexError, match=f"label {wrong} is out of range for the 11 classes"):
        sw.cross_entropy(table.T, np.array([0, -100, wrong, 1] * 2)).item()
    assert sw.embedding(np.array([0, 10]), table).sum().item() == 16


NEVER_READS = """
import numpy as np, pytest, shardwise as sw
from tests import strict_cupy
from tests.gpu.conftest import REAL
if not REAL:
    strict_cupy.install(pytest.MonkeyPatch())
sw.embedding(np.array([11]), sw.ones((11, 8), sw.init_mesh(), device="cuda"))
"""


@pytest.mark.slow
def test_a_wrong_id_fails_a_program_that_reads_nothing(cupy, mesh, request):
    sw.embedding(np.array([0]), sw.ones((11, 8), mesh, device="cuda"))
    command = [sys.executable, "-c", NEVER_READS]
    ended = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1
    assert "id 11 is out of range" in ended.stderr


def test_the_stand_in_is_strict(pretend):
    gpu = pretend()
    x = sys.modules["cupy"].arange(3.0)
    for misuse in (
        lambda: np.asarray(x),
        lambda: x + np.ones(3),
        lambda: np.ones(3) + x,
        lambda: np.concatenate([x, np.ones(3)]),
        lambda: x.__setitem__(..., np.ones(3)),
        lambda: x.flags.writeable,
        lambda: MPI.COMM_SELF.Bcast(x),
    ):
        with pytest.raises((TypeError, ValueError, AttributeError)):
            misuse()
    assert float(x[x > 1][0]) == 2
    assert gpu.waits == ["a boolean mask", "get"]


def test_operators_on_large_tensors_reuse_temporaries_on_the_device(cupy, mesh):
    def expression(x, y):
        y = y + 0
        for _ in range(2):
            y += 0.5 * x
        return 1 - (np.exp(x) * y - 2 * x) / 3

    arrays = sample((301, 257), np.float32), sample((301, 257), np.float32, seed=1)
    tensors = [sw.shard_tensor(array, mesh, [Shard(0)], device="cuda") for array in arrays]
    assert_same(expression(*tensors), expression(*arrays))
    for tensor, array in zip(tensors, arrays, strict=True):
        assert_same(tensor, array)


@pytest.mark.ranks(2)
def test_every_thread_uses_the_ranks_gpu(pretend, mesh):
    gpu = pretend(count=2)
    x = sw.ones(3, mesh, device="cuda")
    for op in (lambda: -x, lambda: x.cumsum(), lambda: sw.ones(3, mesh, device="cuda")):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(op).result()
            assert thread.submit(lambda: gpu.number).result() == sw.rank()
