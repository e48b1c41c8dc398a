"""Starting MPI, which happens on first use and never on import."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.comm import faults
from shardwise.errors import CommError, LayoutError, UsageError
from shardwise.layout import ProcessMesh

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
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


_world: World | None = None


def load_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CommError(f"no MPI library was found. {NO_MPI_ADVICE}") from error
    return MPI


def init(comm: Any = None) -> None:
    """Use an mpi4py communicator as the world. Optional; call it before anything else, on all its ranks."""
    global _world
    mpi = load_mpi()
    if _world is not None:
        if comm is None or comm.Compare(_world.comm) == mpi.CONGRUENT:
            return
        raise UsageError("shardwise has already started on other ranks; call sw.init(comm) before all else")
    private = (mpi.COMM_WORLD if comm is None else comm).Dup()
    node = private.Split_type(mpi.COMM_TYPE_SHARED)
    _world = World(mpi, private, private.rank, private.size, node.rank, node.size)
    node.Free()
    _share_threads(_world.local_size)
    faults.install_hooks(_world.comm)


def world() -> World:
    if _world is None:
        init()
    assert _world is not None
    return _world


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


def _share_threads(local_size: int) -> None:
    """Left alone, every rank's BLAS would take all cores."""
    if local_size == 1 or any(name in os.environ for name in THREAD_VARIABLES):
        return
    import threadpoolctl

    threads = max(1, min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // local_size))
    threadpoolctl.threadpool_limits(threads)
    # For libraries that load later, such as SciPy's own BLAS.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
