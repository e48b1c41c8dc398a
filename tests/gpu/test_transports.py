"""Reshards of device blocks on real ranks, through each transport, and the choice between them."""

import itertools
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.backend import devices
from shardwise.comm.gpu import choice, through_mpi
from shardwise.comm.transport import describe
from shardwise.comm.world import world
from shardwise.errors import CommError
from shardwise.launch.doctor import check_gpus
from tests import strict_cupy
from tests.gpu.conftest import REAL
from tests.launch.jobs import run, with_shardwise
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes

REDUCERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def from_terms(terms, mesh, op="sum"):
    term = devices.to_device(np.array(terms[sw.rank()]), "cuda")
    return sw.from_local(term, mesh, [Partial(op)], shape=term.shape)


@pytest.mark.ranks(*((1, 2, 4) if REAL else (3, 4)))
@pytest.mark.parametrize("shape", [(), (5, 3), (12, 12), (0, 2)], ids=str)
def test_any_layout_to_any_layout(transport, shape):
    whole = sample(shape, np.int64)
    for mesh in world_meshes():
        pairs = list(itertools.product(all_layouts(mesh, len(shape)), repeat=2))
        for source, target in random.Random(0).sample(pairs, min(len(pairs), 40 if REAL else 16)):
            y = distribute(whole, source).to("cuda").reshard(target)
            assert (y.dist_attr, y.device) == (target, "cuda")
            assert_same(y.to("cpu"), whole)


@pytest.mark.ranks(4)
def test_other_meshes_and_other_ranks(transport):
    rng, whole = random.Random(0), sample((4, 6), np.int32)
    for meshes in itertools.permutations(map(sw.ProcessMesh, ([3, 1, 2, 0], [0, 1], [[2], [3]], [2])), 2):
        source, target = (rng.choice(list(all_layouts(mesh, 2))) for mesh in meshes)
        assert_same(distribute(whole, source).to("cuda").reshard(target.placements, mesh=target.mesh), whole)


@pytest.mark.ranks(2)
def test_routed_rows(transport, mesh):
    whole, ids = sample((7, 3)), np.array([6, 6, 0, 5, 4])
    table, split = (sw.shard_tensor(array, mesh, [Shard(0)], device="cuda") for array in (whole, ids))
    assert_same(table[split].to("cpu"), whole[ids])
    assert_same(np.median(table).to("cpu"), np.median(whole))
    with pytest.raises(IndexError, match="id 7 is out of range"):
        sw.embedding(split + 1, table)


@pytest.mark.ranks(2, 3)
def test_every_dtype_reduces_as_numpy_does(transport, mesh):
    dtypes = [*map(np.dtype, "?bBhHiIlLefdFD"), *[sw.bfloat16] * (devices.cupy_major_version() >= 14)]
    for dtype, (op, reducer) in itertools.product(dtypes, REDUCERS.items()):
        terms = np.random.default_rng(0).integers(0, 4, (mesh.size(), 6)).astype(dtype)
        if terms.dtype.kind == "f":
            terms[0, 0] = terms[-1, 1] = np.nan
        for target in (Replicate(), Shard(0)):
            assert_same(from_terms(terms, mesh, op).reshard([target]), reducer.reduce(terms, dtype=dtype))


@pytest.mark.ranks(3)
def test_16_bit_terms_add_up_in_float32(transport, mesh):
    terms = np.array([np.arange(2048, 2060, 2), [1] * 6, [1] * 6], np.float16)
    for target in (Replicate(), Shard(0)):
        assert from_terms(terms, mesh).reshard([target]).numpy().tolist() == list(range(2050, 2062, 2))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("setting", "total"), [("", 258), ("float32", 258), ("16bit", 256)])
def test_bfloat16_sums_use_nccls_reductions(pretend, mesh, monkeypatch, setting, total):
    gpu = pretend(count=3)
    monkeypatch.setenv(choice.REDUCE_VARIABLE, setting)
    terms = np.array([[256] * 6, [1] * 6, [1] * 6], sw.bfloat16)
    from_terms(terms, mesh).numpy()
    for target, call in [(Replicate(), "allReduce"), (Shard(0), "reduceScatter")]:
        gpu.calls.clear()
        gpu.waits.clear()
        y = from_terms(terms, mesh).reshard([target])
        assert (gpu.calls, gpu.waits) == ({call: 1}, [])
        assert_same(y, np.full(6, total, sw.bfloat16), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("call", "ranks"), [("get_unique_id", [0]), ("init", [0, 1]), ("allReduce", [1])])
def test_where_nccl_fails_to_start_all_take_the_next_transport(pretend, mesh, monkeypatch, call, ranks):
    gpu, said = pretend(count=2), []
    gpu.nccl_fails_in = call if sw.rank() in ranks else None
    monkeypatch.setattr(world().watch, "say", said.append)
    assert from_terms([1.0, 2.0], mesh).item() == 3
    assert [type(chosen).__name__ for chosen in choice._transports.values()] == ["StagedTransport"]
    assert ("UNHANDLED_CUDA_ERROR" in str(said)) == (sw.rank() in ranks)
    assert ("not --gpus-per-task" in str(said)) == (sw.rank() == 0)
    choice._transports.clear()
    monkeypatch.setenv(choice.VARIABLE, "nccl")
    with pytest.raises(CommError, match=r"fails to start.*not --gpus-per-task"):
        from_terms([1.0, 2.0], mesh).item()


@pytest.mark.slow
@pytest.mark.skipif(REAL, reason="needs the stand-in for CuPy")
@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("start", "timeout: rank 0 waited 2 s for NCCL to start"),
        ("stream", "timeout: the GPU of rank 1 waited 2 s for NCCL's all_gather"),
        ("stream, no abort", "CommError: timeout: the GPU of rank 1"),
    ],
)
def test_the_timeout_covers_nccl(request, fault, complaint):
    status, output = run(with_shardwise(2, "-m", "tests.gpu.stalling_job", fault), request.config.rootpath)
    assert status != 0
    assert complaint in output


@pytest.mark.ranks(2)
@pytest.mark.parametrize("version", ["13.6.0", "14.0.0"])
def test_nccl_uses_its_collectives_for_even_pieces_and_the_host_never_waits(pretend, mesh, version):
    gpu = pretend(count=2, version=version)
    even, uneven = np.arange(24.0).reshape(4, 6), np.arange(15.0).reshape(3, 5)
    from_terms([even, even], mesh).numpy()
    assert gpu.calls["ncclCommInitRank"] == 1
    for whole, source, target, calls in [
        (even, Partial(), Replicate(), {"allReduce": 1}),
        (even, Partial(), Shard(1), {"reduceScatter": 1}),
        (even, Shard(1), Replicate(), {"allGather": 1}),
        (even, Shard(0), Shard(1), {"send": 1, "recv": 1}),
        (uneven, Partial(), Shard(0), {"send": 1, "recv": 1}),
        (uneven, Shard(0), Replicate(), {"send": 1, "recv": 1}),
        (even, Partial("max"), Replicate(), {"send": 1, "recv": 1}),
    ]:
        x = sw.shard_tensor(whole, mesh, [source]).to("cuda")
        gpu.calls.clear()
        gpu.waits.clear()
        y = x.reshard([target])
        assert (gpu.calls, gpu.waits) == (calls, [])
        assert_same(y, whole)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("machines", "expected"),
    [
        ([{"count": 3, "mpi_reads_device": True}] * 3, "NcclTransport"),
        ([{"count": 2, "mpi_reads_device": True}] * 3, "CudaAwareTransport"),
        ([{"count": 1}] * 3, "StagedTransport"),
        ([{"count": 3, "mpi_reads_device": True}] * 2 + [{"count": 3, "nccl": False}], "StagedTransport"),
    ],
)
def test_all_ranks_choose_the_best_that_all_can_use(pretend, mesh, machines, expected):
    gpu = pretend(**machines[sw.rank()])
    assert from_terms([1.0, 2.0, 4.0], mesh).item() == 7
    assert [type(chosen).__name__ for chosen in choice._transports.values()] == [expected]
    assert gpu.number == sw.rank() % gpu.count


@pytest.mark.ranks(2)
def test_groups_past_the_limit_do_without_nccl(pretend, monkeypatch):
    gpu = pretend(count=2)
    monkeypatch.setattr(choice, "COMMUNICATOR_LIMIT", 1)
    for ranks in ([0, 1], [1, 0]):
        assert from_terms([1.0, 2.0], sw.ProcessMesh(ranks)).item() == 3
    assert (gpu.calls["ncclCommInitRank"], len(choice._transports)) == (1, 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (["nccl", "nccl"], "ranks share a GPU"),
        (["mpi", "mpi"], "does not say that it is CUDA-aware"),
        (["staged", ""], r"differs between ranks \(auto, staged\)"),
        (["gloo", "gloo"], "one of auto, nccl, mpi, staged, not 'gloo'"),
    ],
)
def test_a_setting_that_cannot_hold_raises_on_every_rank(pretend, mesh, monkeypatch, settings, complaint):
    pretend()
    monkeypatch.setenv(choice.VARIABLE, settings[sw.rank()])
    with pytest.raises(sw.ShardwiseError, match=complaint):
        from_terms([1.0, 2.0], mesh).item()


@pytest.mark.slow
def test_ranks_that_disagree_are_told_so_before_nccl_sees_it():
    job = Path(__file__).with_name("disagreeing_job.py")
    command = [sys.executable, "-m", "shardwise", "run", "-n", "2", "-m", f"tests.gpu.{job.stem}"]
    ended = subprocess.run(command, cwd=job.parents[2], capture_output=True, text=True, timeout=120)
    assert ended.returncode
    assert all(text in ended.stderr for text in ("all_reduce", "all_gather", job.name)), ended.stderr


@pytest.mark.skipif(REAL, reason="a cluster's MPI may well be CUDA-aware")
def test_the_mpi_wheels_are_not_taken_for_cuda_aware():
    assert through_mpi.mpi_is_cuda_aware() is False


def test_describe(pretend):
    pretend(count=2)
    facts = describe()
    assert facts["GPU"] == "Pretend GPU (number 0 of 2 visible)"
    assert (facts["GPU transport"], facts["GPU transport on a shared GPU"]) == ("nccl", "staged")
    pretend(count=0)
    assert "CuPy finds none" in describe()["GPU"]


@pytest.mark.ranks(2)
def test_doctor_tries_each_ranks_gpu(pretend, mesh, monkeypatch, capsys):
    def check():
        passed = check_gpus(mesh)
        return passed, " ".join(world().comm.bcast(capsys.readouterr().out).split())

    def missing(*_):
        raise ImportError("libcublas.so.12: cannot open shared object file")

    pretend(count=0)
    assert check() == (True, "")
    pretend(count=2)
    assert check() == (
        True,
        " ".join(f"GPU {x}: ranks 0, 1: passed" for x in ("kernel", "product", "transfer")),
    )
    if sw.rank() == 1:
        monkeypatch.setattr(strict_cupy.cublas, "gemmEx", missing)
    passed, said = check()
    assert not passed
    assert (
        "rank 0: passed GPU product: rank 1: FAILED; it needs cuBLAS; install shardwise with the extra"
        in said
    )
