"""The Slurm batch script that runs a program."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardwise.errors import ArgumentError


def batch_script(
    program: Sequence[str],
    *,
    name: str,
    ranks: int,
    threads: int | None,
    variables: Mapping[str, str],
    folder: Path | None,
    sbatch_options: Sequence[str],
    srun_options: Sequence[str],
) -> str:
    # Recent versions of srun do not inherit this from sbatch.
    cores = [f"--cpus-per-task={threads}"] if threads else []
    job_name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    options = [f"--job-name={job_name}", f"--ntasks={ranks}", *cores, *sbatch_options]
    lines = [
        "#!/bin/bash",
        *map(_directive, options),
        "",
        "set -e",
        f"cd {shlex.quote(os.getcwd())}",
        *([f"mkdir -p -- {shlex.quote(str(folder))}"] if folder else []),
        *(f"export {variable}={shlex.quote(value)}" for variable, value in variables.items()),
        shlex.join(["srun", "--kill-on-bad-exit=1", *cores, *srun_options, *program]),
    ]
    return "\n".join(lines) + "\n"


def _directive(option: str) -> str:
    """A directive is a comment to the shell, so quoting cannot make a line break in it safe."""
    flag, equals, value = option.partition("=")
    if not re.fullmatch(r"--[a-z][a-z-]*", flag) or not value.isprintable():
        raise ArgumentError(f"an sbatch option is one line, such as --partition=gpu, not {option!r}")
    return f"#SBATCH {flag}{equals}{shlex.quote(value) if equals else ''}"
