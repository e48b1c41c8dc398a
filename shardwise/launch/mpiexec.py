"""Finding mpiexec, and what each MPI needs on its command line and in its environment."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from shardwise.comm.environment import JOB_VARIABLE, is_rank_variable, is_scheduled
from shardwise.comm.faults import RANK_PROCESS_VARIABLE
from shardwise.comm.world import NO_MPI_ADVICE
from shardwise.errors import CommError

# What describes a host or a login on it, or is the scheduler's or the launcher's to set.
_HOSTS_OWN = re.compile(
    r"\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|NCCL_HOSTID|HOST|HOSTNAME|DISPLAY|TMPDIR|PWD|OLDPWD|SHLVL|_"
    r"|(SSH_|XDG_SESSION_|XDG_RUNTIME_|SLURM|PBS_|LSB_|OMPI_|PMIX_|PRTE_)\w*"
)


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
        given = {option.lstrip("-") for option in options}
        if self.is_open_mpi:
            if not given & {"map-by", "oversubscribe"}:
                words.append("--oversubscribe")
            if not given & {"map-by", "bind-to"}:
                # Otherwise a rank and all its BLAS threads are pinned to one core.
                words += ["--bind-to", "none"]
            for name in self._forwarded():
                words += ["-x", name]
        elif "HYDRA" in self.version and is_scheduled() and not given & {"genvall", "genvlist", "genvnone"}:
            # By default MPICH sends everything, over the GPUs that the scheduler has given each host.
            words += ["-genvlist", ",".join([*self._forwarded(), JOB_VARIABLE])]
        return [*words, *options, *program]

    def _forwarded(self) -> list[str]:
        """The variables that ranks on other hosts get from this one."""
        return sorted(
            name for name in self.environment() if name.isidentifier() and not _HOSTS_OWN.fullmatch(name)
        )

    def environment(self) -> dict[str, str]:
        # What an enclosing job has set would make the new ranks try to join that one.
        variables = {
            name: value
            for name, value in os.environ.items()
            if not is_rank_variable(name) and name not in (RANK_PROCESS_VARIABLE, JOB_VARIABLE)
        }
        if "SLURM_STEP_ID" in variables:
            # mpiexec starts its daemons with srun, which would wait for the cores that this step holds.
            variables.setdefault("SLURM_OVERLAP", "1")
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
