"""Finding mpiexec, and what each MPI needs on its command line and in its environment."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from shardwise.comm.environment import JOB_VARIABLE
from shardwise.comm.faults import RANK_PROCESS_VARIABLE
from shardwise.comm.world import NO_MPI_ADVICE
from shardwise.errors import CommError

# Inherited from an enclosing job, these would make the new ranks try to join that one.
_JOB_PREFIXES = (
    "PMI_",
    "PMIX_",
    "OMPI_COMM_WORLD_",
    "HYDI_",
    "MPI_LOCAL",
    RANK_PROCESS_VARIABLE,
    JOB_VARIABLE,
)
_SETTING_PREFIX = "PMIX_MCA_"
# MPICH hands the whole environment to ranks on other hosts; Open MPI only what is named.
_FORWARDED_PREFIXES = ("SHARDWISE_", "PYTHON", "MPI4PY_", "OMP_", "OPENBLAS_", "MKL_", "NUMBA_", "NCCL_")


@dataclass(frozen=True)
class Mpiexec:
    path: str
    version: str

    @property
    def is_open_mpi(self) -> bool:
        return "Open MPI" in self.version or "OpenRTE" in self.version

    def command(
        self,
        ranks: int,
        program: Sequence[str],
        *,
        hosts: Mapping[str, int] | None = None,
        tag_output: bool = False,
        options: Sequence[str] = (),
    ) -> list[str]:
        """The command line that runs `program`. `options` go to mpiexec as they are."""
        words = [self.path, "-n", str(ranks)]
        if hosts:
            listed = ",".join(f"{host}:{slots}" for host, slots in hosts.items())
            words += ["--host" if self.is_open_mpi else "-hosts", listed]
        if tag_output:
            words.append("--tag-output" if self.is_open_mpi else "-prepend-rank")
        if self.is_open_mpi:
            given = {option.lstrip("-") for option in options}
            if not given & {"map-by", "oversubscribe"}:
                words.append("--oversubscribe")
            if not given & {"map-by", "bind-to"}:
                # Otherwise a rank and all its BLAS threads are pinned to one core.
                words += ["--bind-to", "none"]
            for name in sorted(self.environment()):
                if name.startswith(_FORWARDED_PREFIXES):
                    words += ["-x", name]
        return [*words, *options, *program]

    def environment(self) -> dict[str, str]:
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_JOB_PREFIXES) or name.startswith(_SETTING_PREFIX)
        }
        # Ranks that iterate over a set of strings must meet its items in the same order.
        variables.setdefault("PYTHONHASHSEED", "0")
        if self.is_open_mpi:
            variables.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
        return variables


def find_mpiexec(name: str | None = None) -> Mpiexec:
    """`name`, SHARDWISE_MPIEXEC, the one beside this Python (whose library mpi4py loads), or PATH's."""
    name = name or os.environ.get("SHARDWISE_MPIEXEC")
    if name:
        path = shutil.which(name)
    else:
        path = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")
    if path is None:
        raise CommError(f"{name} is not a program" if name else f"found no mpiexec. {NO_MPI_ADVICE}")
    return Mpiexec(path, _version(path))


@cache
def _version(path: str) -> str:
    answer = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace")
    return " ".join(answer.stdout.strip().partition("\n\n")[0].split()[:5])
