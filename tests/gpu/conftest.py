"""These tests run on the stand-in for CuPy; with SHARDWISE_TEST_GPU=1 (`make test-gpu`), on real GPUs."""

import collections
import os

import pytest

import shardwise as sw
from shardwise.backend import devices
from shardwise.backend.dtypes import as_dtype
from shardwise.comm.gpu import choice, nccl, streams
from shardwise.comm.world import world
from shardwise.errors import CommError
from shardwise.kernels.cuda import rows
from tests import strict_cupy

REAL = os.environ.get("SHARDWISE_TEST_GPU") == "1"

# Starting NCCL takes seconds, so real transports last from test to test.
_real_transports = collections.defaultdict(dict)


def pytest_report_header():
    return f"GPU tests run on: {'real GPUs' if REAL else 'a stand-in for CuPy'}"


def _forget_the_machine():
    devices._start_cupy.cache_clear()
    nccl.load_nccl.cache_clear()
    streams.transfer_stream.cache_clear()
    rows._records.clear()


@pytest.fixture
def pretend(monkeypatch):
    """pretend(count=2, ...) puts the stand-in in CuPy's place, and returns what it records."""
    if REAL:
        pytest.skip("needs the stand-in for CuPy")

    def install(**machine):
        _forget_the_machine()
        monkeypatch.setattr(choice, "_transports", {})
        monkeypatch.setattr(choice, "mpi_is_cuda_aware", lambda: machine.get("mpi_reads_device", False))
        return strict_cupy.install(monkeypatch, **machine)

    monkeypatch.delenv(choice.VARIABLE, raising=False)
    yield install
    _forget_the_machine()


@pytest.fixture
def cupy(request):
    if not REAL:
        request.getfixturevalue("pretend")()
    return devices.module_for("cuda")


@pytest.fixture(params=["staged", "mpi", "nccl"])
def transport(request, monkeypatch):
    """The test runs once for each transport that the machine has."""
    name = request.param
    if REAL:
        monkeypatch.setattr(choice, "_transports", _real_transports[name])
        if name == "nccl" and devices.module_for("cuda").cuda.runtime.getDeviceCount() < sw.world_size():
            # Ranks that NCCL takes for separate hosts may share a GPU, and talk over the loopback device.
            monkeypatch.setenv("NCCL_HOSTID", f"rank-{sw.rank()}")
            monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    else:
        request.getfixturevalue("pretend")(count=sw.world_size(), mpi_reads_device=name == "mpi")
    monkeypatch.setenv(choice.VARIABLE, name)
    try:
        choice.choose(world().comm.allgather(choice._own_facts()))
    except CommError as error:
        pytest.skip(str(error))
    return name


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64"])
def dtype(request, cupy):
    if request.param == "bfloat16" and devices.cupy_major_version() < 14:
        pytest.skip("bfloat16 needs CuPy 14")
    return as_dtype(request.param)
