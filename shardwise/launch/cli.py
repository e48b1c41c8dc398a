"""The `shardwise` command."""

from __future__ import annotations

import argparse
import math
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shardwise import __version__
from shardwise.comm.environment import THREAD_VARIABLES, is_scheduled, usable_cores
from shardwise.comm.settings import read_environment
from shardwise.errors import ArgumentError, CommError, ShardwiseError
from shardwise.launch import slurm
from shardwise.launch.hosts import parse_hosts, read_hostfile
from shardwise.launch.job import rank_command, supervise
from shardwise.launch.mpiexec import find_mpiexec

_SELF_CHECK_SECONDS = 120.0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(options.act(options))
    except ShardwiseError as error:
        print(f"shardwise: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    job = argparse.ArgumentParser(add_help=False)
    add = job.add_argument
    add(
        "-n",
        "-np",
        "--ranks",
        type=_count,
        metavar="N",
        help="the number of ranks (default: one a core or slot)",
    )
    where = job.add_mutually_exclusive_group().add_argument
    where("--hosts", metavar="A:4,B:4", help="the hosts to run on, with or without their numbers of slots")
    where("--hostfile", metavar="FILE", help="a file with one host a line")
    add("--threads", type=_count, metavar="N", help="BLAS threads a rank (default: its share of the cores)")
    add("--mpiexec", metavar="PATH", help="the launcher (default: the one beside this Python, else PATH's)")
    add(
        "--mpiexec-args",
        metavar="TEXT",
        type=shlex.split,
        action="extend",
        default=[],
        help="more options for the launcher, as in --mpiexec-args='-iface ib0'",
    )

    parser = argparse.ArgumentParser(prog="shardwise", description="A distributed tensor runtime on MPI.")
    parser.add_argument("--version", action="version", version=f"shardwise {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    doctor = commands.add_parser(
        "doctor", parents=[job], help="report what is installed and run a self-check"
    )
    doctor.set_defaults(act=_doctor)
    run = commands.add_parser(
        "run", parents=[job], help="run a Python program on several ranks", allow_abbrev=False
    )
    run.set_defaults(act=_run)
    add = run.add_argument
    output = run.add_mutually_exclusive_group().add_argument
    output("--tag-output", action="store_true", help="start each line of output with its rank")
    output("--output-dir", type=Path, metavar="DIR", help="write each rank's output to DIR/rankN.log")
    output("--rank0-stdout", action="store_true", help="show only rank 0's standard output, and all errors")
    add("--strict", action="store_true", help="also check replicated data and call sites")
    add("--timeout", metavar="SECONDS", help="end the job when a rank has waited this long (default: 1800)")
    add("--slurm", action="store_true", help="run nothing; print a Slurm batch script")
    add(
        "--sbatch",
        metavar="OPTION",
        action="append",
        default=[],
        help="for the script, as in --sbatch=--nodes=2",
    )
    add("-m", dest="is_module", action="store_true", help="the program is a module")
    add("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _run(options: argparse.Namespace) -> int:
    words = options.program[options.program[:1] == ["--"] :]
    if not words:
        raise ArgumentError("name a program, as in `shardwise run -n 4 train.py` or `... -m package.module`")
    program = [sys.executable, "-m" if options.is_module else "--", *words]
    variables = dict.fromkeys(THREAD_VARIABLES, str(options.threads)) if options.threads else {}
    if options.strict:
        variables["SHARDWISE_STRICT"] = "1"
    if options.timeout is not None:
        variables["SHARDWISE_TIMEOUT"] = options.timeout
    os.environ.update(variables)
    read_environment()  # refuses a bad value once, and not on every rank
    if options.slurm:
        print(_batch_script(options, program, variables), end="")
        return 0
    if options.sbatch:
        raise ArgumentError("--sbatch is for the script that --slurm prints")
    if not options.is_module and not os.path.exists(words[0]):
        raise ArgumentError(f"there is no file {words[0]}; for a module, use -m")
    folder = options.output_dir and _made_folder(options.output_dir)
    status = _launch(
        options, rank_command(program, folder, options.rank0_stdout), tag_output=options.tag_output
    )
    if status and folder:
        logs = f"{shlex.quote(str(folder))}/rank*.log"
        print(f"shardwise: the job failed; to see why: grep -A 40 ^shardwise: {logs}", file=sys.stderr)
    return status


def _launch(
    options: argparse.Namespace, command: list[str], tag_output: bool = False, timeout: float = math.inf
) -> int:
    mpiexec = find_mpiexec(options.mpiexec)
    cores = len(usable_cores())
    if options.hosts is None and options.hostfile is None:
        hosts, ranks = None, options.ranks or cores
    else:
        entries = read_hostfile(options.hostfile) if options.hosts is None else options.hosts.split(",")
        hosts = parse_hosts(entries, options.ranks)
        ranks = options.ranks or sum(hosts.values())
    # Where ranks may land on other hosts, each works out its own share when it starts MPI.
    is_local = hosts is None and not options.mpiexec_args and not is_scheduled()
    if options.threads or (is_local and not set(THREAD_VARIABLES) & set(os.environ)):
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(options.threads or max(1, cores // ranks))))
    words = mpiexec.command(ranks, command, hosts=hosts, tag_output=tag_output, options=options.mpiexec_args)
    return supervise(words, mpiexec.environment(), timeout)


def _batch_script(options: argparse.Namespace, program: list[str], variables: dict[str, str]) -> str:
    if options.ranks is None or options.hosts or options.hostfile:
        raise ArgumentError(
            "--slurm needs -n, and takes no hosts: Slurm picks them (--sbatch=--nodelist=...)"
        )
    srun_options = []
    with suppress(CommError):  # without an mpiexec to go by, the cluster's default holds
        srun_options.append("--mpi=pmix" if find_mpiexec(options.mpiexec).is_open_mpi else "--mpi=pmi2")
    if options.tag_output:
        srun_options.append("--label")
    if options.rank0_stdout:
        srun_options += ["--output=0", "--error=all"]
    if options.output_dir:
        srun_options.append(f"--output={str(options.output_dir).replace('%', '%%')}/rank%t.log")
    return slurm.batch_script(
        program,
        name=os.path.basename(program[2]).removesuffix(".py"),
        ranks=options.ranks,
        threads=options.threads,
        variables={"PYTHONHASHSEED": "0", **variables},
        folder=options.output_dir,
        sbatch_options=options.sbatch,
        srun_options=srun_options + options.mpiexec_args,
    )


def _made_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"cannot make the output folder {folder}: {error.strerror}") from None
    return folder.absolute()


def _doctor(options: argparse.Namespace) -> int:
    from shardwise.launch import doctor

    doctor.show_software()
    doctor.show_launcher(find_mpiexec(options.mpiexec))
    options.ranks = options.ranks or (None if options.hosts or options.hostfile else 2)
    status = _launch(options, rank_command(doctor.SELF_CHECK), timeout=_SELF_CHECK_SECONDS)
    if status:
        doctor.show(
            "self-check", f"FAILED with status {status}; docs/failures.md explains the messages above"
        )
    return status
