"""Starting MPI, which happens on first use and never on import."""

from __future__ import annotations

import math
import os
import re
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.backend import devices
from shardwise.comm import faults
from shardwise.comm.environment import THREAD_VARIABLES, launched_as, usable_cores
from shardwise.comm.settings import read_environment, settings
from shardwise.comm.watch import Watch
from shardwise.comm.watchdog import watched
from shardwise.comm.workers import AbsentMpi, Parent, spawning_rank, tell_workers
from shardwise.errors import ArgumentError, CommError, LayoutError, UsageError
from shardwise.layout import ProcessMesh

NO_MPI_ADVICE = (
    "Install one with `pip install mpich` (shardwise's extra [mpich]), or load your cluster's MPI module; "
    "MPI4PY_LIBMPI picks a library by path."
)


@dataclass(frozen=True)
class World:
    mpi: Any
    comm: Any
    """A private duplicate, so that our messages never meet the application's."""
    rank: int
    size: int
    local_rank: int
    local_size: int
    shares_cores: bool
    """Whether this host runs more ranks than it has cores for them."""
    watch: Watch
    local_ranks: frozenset[int] = frozenset()
    """Those on this host."""


_world: World | None = None

faults.guard_start()
devices.local_rank = lambda: world().local_rank


def load_mpi() -> Any:
    try:
        with _timeout_of_start():
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CommError(f"no MPI library was found. {NO_MPI_ADVICE}") from error
    return MPI


def _timeout_of_start() -> AbstractContextManager[None]:
    """Importing mpi4py starts MPI, which waits for every rank."""
    rank, size = launched_as()
    if size == 1 or "mpi4py.MPI" in sys.modules:
        return nullcontext()
    read_environment()
    return watched(
        rank, "the other ranks to start MPI", "see whether one has ended, or its host has no network"
    )


def init(comm: Any = None, *, abort_on_error: bool = True) -> None:
    """Use an mpi4py communicator as the world. Optional; call it before anything else, on all its ranks.

    With `abort_on_error=False`, shardwise leaves uncaught exceptions and `sys.exit` to the application, and
    raises CommError where it would have ended the job.
    """
    global _world
    if _world is None and (parent := spawning_rank()):
        absent = AbsentMpi(parent)
        _world = World(absent, absent, *parent[1:], False, Watch(absent, False))
    if _world is not None and isinstance(_world.mpi, AbsentMpi):
        return
    mpi = load_mpi()
    if mpi.Is_finalized() or not mpi.Is_initialized():
        raise UsageError("MPI is not running: use shardwise after MPI.Init() and before MPI.Finalize()")
    if comm is not None and (not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL):
        raise ArgumentError(f"sw.init takes an mpi4py intracommunicator that holds this rank, not {comm!r}")
    if _world is None:
        read_environment()
        _require_one_job(mpi)
        _world = _start(mpi, mpi.COMM_WORLD if comm is None else comm)
    elif comm is not None and comm.Compare(_world.comm) not in (mpi.CONGRUENT, mpi.IDENT):
        raise UsageError("shardwise has already started on other ranks; call sw.init(comm) before all else")
    _world.watch.aborts = abort_on_error
    faults.guard(mpi, _world.watch)


def _require_one_job(mpi: Any) -> None:
    launched = launched_as()[1]
    if launched > 1 and mpi.COMM_WORLD.size == 1:
        raise CommError(
            f"the launcher started {launched} ranks, but MPI sees {launched} separate jobs of one rank: this "
            f"is the wrong mpiexec for {mpi.get_vendor()[0]}, the library that mpi4py loaded. Use `shardwise "
            "run` or that library's own mpiexec; for srun, pass --mpi=pmix or --mpi=pmi2"
        )


def _start(mpi: Any, comm: Any) -> World:
    private = _duplicate(comm)
    node = private.Split_type(mpi.COMM_TYPE_SHARED)
    mine = usable_cores()
    neighbours = sum(bool(mine & theirs) for theirs in node.allgather(mine))
    local_rank, local_size = node.rank, node.size
    local_ranks = frozenset(node.allgather(private.rank))
    node.Free()
    watch = Watch(private.Dup(), private.size == mpi.COMM_WORLD.size)
    tell_workers(Parent(os.getpid(), private.rank, private.size, local_rank, local_size))
    os.register_at_fork(after_in_child=watch.on_fork)
    _unlink_shared_memory(alone=mpi.COMM_WORLD.size == 1)
    if neighbours > 1:
        _limit_threads(max(1, len(mine) // neighbours))
    return World(
        mpi,
        private,
        private.rank,
        private.size,
        local_rank,
        local_size,
        neighbours > len(mine),
        watch,
        local_ranks,
    )


def _duplicate(comm: Any) -> Any:
    private, request = comm.Idup()
    started = time.monotonic()
    warn_after = settings.warn_after
    while not request.Test():
        waited = time.monotonic() - started
        if waited > min(warn_after, settings.timeout):
            text = (
                f"rank {comm.rank} has waited {waited:.0f} s for the other ranks to start shardwise; every "
                "rank must use it, or call sw.init(comm) with the ranks that do"
            )
            if waited > settings.timeout:
                raise CommError(text)
            os.write(2, f"shardwise: {text}\n".encode())
            warn_after = math.inf
        time.sleep(min(waited / 10, 0.01))
    return private


def _unlink_shared_memory(alone: bool) -> None:
    """MPICH leaves its file behind after a fault, and Open MPI after every run without a launcher.

    All ranks that need the file have mapped it by now, so it can do without a name.
    """
    pattern = rb"/dev/shm/(?:mpich_shm_|sm_segment\.)\S+$" if alone else rb"/dev/shm/mpich_shm_\S+$"
    with suppress(OSError):
        for path in set(re.findall(pattern, Path("/proc/self/maps").read_bytes(), re.M)):
            os.unlink(path)


def world() -> World:
    if _world is None:
        init()
    assert _world is not None
    return _world


def has_started() -> bool:
    return _world is not None


def rank() -> int:
    """This process's rank in the world."""
    return world().rank


def world_size() -> int:
    """The number of ranks in the world."""
    return world().size


def init_mesh(shape: int | Sequence[int] = (-1,), dim_names: Sequence[str] | None = None) -> ProcessMesh:
    """All ranks in row-major order. One length may be -1, for as many as fit."""
    lengths = tuple(np.atleast_1d(shape).tolist())
    size = world_size()
    if not all(isinstance(n, int) and (n > 0 or n == -1) for n in lengths) or lengths.count(-1) > 1:
        raise LayoutError(f"a mesh shape has positive integer lengths and at most one -1, but got {shape}")
    known = abs(math.prod(lengths))
    if size % known if -1 in lengths else size != known:
        needs = f"a multiple of {known}" if -1 in lengths else str(known)
        raise LayoutError(
            f"a mesh of shape {lengths} needs {needs} ranks, but the world has {size}; start the job with "
            f"`shardwise run -n {known}`, or change the shape (sw.ProcessMesh takes a subset of ranks)"
        )
    return ProcessMesh(np.arange(size).reshape(lengths), dim_names)


def require_in_world(mesh: ProcessMesh) -> None:
    highest = max(mesh.ranks)
    if highest >= world_size():
        raise LayoutError(
            f"the mesh names rank {highest}, but the world has only {world_size()} ranks; "
            f"start the job with `shardwise run -n {highest + 1}`, or use a smaller mesh"
        )


def _limit_threads(threads: int) -> None:
    """Left alone, every rank's BLAS would take all cores."""
    if any(name in os.environ for name in THREAD_VARIABLES):
        return
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    # For libraries that load later, such as SciPy's own BLAS.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
