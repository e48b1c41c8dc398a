"""What the launcher (mpiexec or srun) tells a process before MPI has started."""

from __future__ import annotations

import os

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

JOB_VARIABLE = "SHARDWISE_JOB"
"""Set by `shardwise run`: a file on its host, in which a rank that aborts writes the exit status."""

# Slurm comes last: an mpiexec inside an allocation starts its daemons with srun.
RANK_AND_SIZE_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def launched_as() -> tuple[int, int]:
    """This process's rank and the job's size; (0, 1) without a launcher."""
    for rank, size in RANK_AND_SIZE_VARIABLES:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def usable_cores() -> set[int]:
    """The cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
