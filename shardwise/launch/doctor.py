"""`shardwise doctor`: what is installed, and whether a small job gives right answers."""

from __future__ import annotations

import platform
import socket
import sys
from collections.abc import Callable
from importlib.metadata import version

import numpy as np
import threadpoolctl

import shardwise as sw
from shardwise.backend.devices import module_for
from shardwise.comm.diagnosis import name_ranks
from shardwise.comm.environment import usable_cores
from shardwise.comm.transport import describe
from shardwise.comm.world import load_mpi, world
from shardwise.launch.mpiexec import Mpiexec
from shardwise.testing import assert_close

SELF_CHECK = (sys.executable, "-c", "from shardwise.launch.doctor import self_check; self_check()")

_TOOLKIT = "install shardwise with the extra [cuda12] or [cuda13], or load the site's CUDA module"


def show(label: str, text: str) -> None:
    print(f"{label + ':':<16}{text}", flush=True)


def show_software() -> None:
    show("shardwise", f"{sw.__version__} on Python {platform.python_version()} ({sys.executable})")
    show("packages", ", ".join(f"{name} {version(name)}" for name in ("numpy", "mpi4py", "numba")))
    show("MPI library", " ".join(load_mpi().Get_library_version().splitlines()[0].split(",")[0].split()))
    show("cores", str(len(usable_cores())))
    for label, text in describe().items():
        show(label, text)


def show_launcher(mpiexec: Mpiexec) -> None:
    show("launcher", f"{mpiexec.path} ({mpiexec.version})")


def self_check() -> None:
    """Every kind of collective, with uneven shards, against NumPy."""
    mesh = sw.init_mesh()
    whole = np.arange(301.0 * 203).reshape(301, 203) % 7
    rows = sw.shard_tensor(whole, mesh, [sw.Shard(0)])
    assert_close(rows.reshard([sw.Shard(1)]), whole)
    assert_close(rows.sum(axis=0), whole.sum(axis=0))
    assert_close(sw.matmul(rows, rows, trans_x=True).reshard([sw.Shard(0)]), whole.T @ whole)
    if not check_gpus(mesh):
        sys.exit(1)
    hosts = set(world().comm.allgather(socket.gethostname()))
    if sw.rank() == 0:
        pools = [f"{pool['internal_api']} {pool['num_threads']}" for pool in threadpoolctl.threadpool_info()]
        show("threads a rank", ", ".join(pools) or "no thread pool found")
        show("self-check", f"passed on {sw.world_size()} ranks ({', '.join(sorted(hosts))})")


def check_gpus(mesh: sw.ProcessMesh) -> bool:
    """False if a GPU is there, but something that it needs is not. Ranks without one are only reported."""
    values = (np.arange(128 * 128).reshape(128, 128) % 7).astype(np.float32)

    def own() -> sw.DistTensor:
        return sw.shard_tensor(values, sw.ProcessMesh([sw.rank()]), device="cuda")

    def kernel() -> None:
        assert_close((sw.sigmoid(own()) + 1).numpy(), 1 / (1 + np.exp(-values)) + 1)

    def product() -> None:
        assert_close((own() @ own()).numpy(), values @ values)

    def transfer() -> None:
        rows = sw.shard_tensor(values, mesh, [sw.Shard(0)], device="cuda")
        assert_close(rows.reshard([sw.Shard(1)]), values)
        assert_close(rows.sum(axis=0), values.sum(axis=0))

    try:
        module_for("cuda")
        absence = ""
    except sw.ShardwiseError as error:
        absence = f"none: {error}"
    absences = world().comm.allgather(absence)
    if all(absences):
        return True
    passed = [
        _on_each_gpu("GPU kernel", kernel, f"it needs NVRTC and CUDA's headers; {_TOOLKIT}", absence),
        _on_each_gpu("GPU product", product, f"it needs cuBLAS; {_TOOLKIT}", absence),
    ]
    if not all(passed) or any(absences):
        return all(passed)
    return _on_each_gpu("GPU transfer", transfer, "try another SHARDWISE_GPU_TRANSPORT", absence)


def _on_each_gpu(label: str, check: Callable[[], None], cure: str, absence: str) -> bool:
    try:
        if not absence:
            check()
        outcome = absence or "passed"
    except AssertionError:
        outcome = "FAILED with wrong values; see whether `nvidia-smi` reports errors"
    except Exception as error:  # each library has its own kinds
        outcome = f"FAILED; {cure} ({type(error).__name__}: {' '.join(str(error).split())[:300]})"
    outcomes = world().comm.allgather(outcome)
    for text in dict.fromkeys(outcomes) if sw.rank() == 0 else ():
        show(label, f"{name_ranks([rank for rank, its in enumerate(outcomes) if its == text])}: {text}")
    return not any(text.startswith("FAILED") for text in outcomes)
