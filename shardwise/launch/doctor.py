"""`shardwise doctor`: what is installed, and whether a small job gives right answers."""

from __future__ import annotations

import platform
import socket
import sys
from importlib.metadata import version

import numpy as np
import threadpoolctl

import shardwise as sw
from shardwise.comm.environment import usable_cores
from shardwise.comm.transport import describe
from shardwise.comm.world import load_mpi, world
from shardwise.launch.mpiexec import Mpiexec
from shardwise.testing import assert_close

SELF_CHECK = (sys.executable, "-c", "from shardwise.launch.doctor import self_check; self_check()")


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
    hosts = set(world().comm.allgather(socket.gethostname()))
    if sw.rank() == 0:
        pools = [f"{pool['internal_api']} {pool['num_threads']}" for pool in threadpoolctl.threadpool_info()]
        show("threads a rank", ", ".join(pools) or "no thread pool found")
        show("self-check", f"passed on {sw.world_size()} ranks ({', '.join(sorted(hosts))})")
