"""What the launcher (mpiexec or srun) tells a process before MPI has started."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

JOB_VARIABLE = "SHARDWISE_JOB"
"""Set by `shardwise run`: a file on its host, in which a rank that aborts writes the exit status."""

# Slurm comes last: an mpiexec inside an allocation starts its daemons with srun.
RANK_AND_SIZE_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)

_MPIEXEC_VARIABLES = {"OMPI_COMM_WORLD_RANK", "HYDI_CONTROL_FD"}
_SCHEDULER_VARIABLES = {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"}


def launched_as() -> tuple[int, int]:
    """This process's rank and the job's size; (0, 1) without a launcher."""
    for rank, size in RANK_AND_SIZE_VARIABLES:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def usable_cores() -> set[int]:
    """The cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def is_scheduled() -> bool:
    """Whether this is part of a job of Slurm, PBS or LSF."""
    return not _SCHEDULER_VARIABLES.isdisjoint(os.environ)


def is_rank_variable(name: str) -> bool:
    """Whether it ties a process to the job whose launcher set it."""
    prefixes = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "HYDI_", "MPI_LOCAL", "SLURM_STEP_NUM_TASKS")
    return name.startswith(prefixes) and not name.startswith("PMIX_MCA_")


def cancel_slurm_step() -> None:
    """If srun started this rank, end them all. By default it lets the others run on when one exits."""
    if _is_started_by_srun() and launched_as()[1] > 1:
        step = "{SLURM_JOB_ID}.{SLURM_STEP_ID}".format_map(os.environ)
        # A container may lack the command.
        with suppress(OSError):
            subprocess.run(["scancel", "--signal=KILL", step])


def _is_started_by_srun() -> bool:
    return "SLURM_STEP_ID" in os.environ and _MPIEXEC_VARIABLES.isdisjoint(os.environ)


def _is_typed_into_slurm_shell() -> bool:
    """`srun --pty` gives its first task a terminal. Only an interactive shell makes process groups in it."""
    if "SLURM_PTY_PORT" not in os.environ or not _is_started_by_srun():
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return os.getpgrp() != os.getsid(0)


def _leave_slurm_shell() -> None:
    """The shell is a task of its step, but a command in it is no rank: no other task would ever join it."""
    if _is_typed_into_slurm_shell():
        for name in list(filter(is_rank_variable, os.environ)):
            del os.environ[name]


_leave_slurm_shell()
