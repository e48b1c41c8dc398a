"""The `shardwise` command."""

import argparse
import os
import shutil
import sys

from shardwise.comm.world import NO_MPI_ADVICE, THREAD_VARIABLES


def main() -> None:
    parser = argparse.ArgumentParser(prog="shardwise")
    run = parser.add_subparsers(required=True).add_parser("run", help="run a Python program on several ranks")
    run.add_argument("-n", type=int, default=2, help="the number of ranks")
    run.add_argument("-m", action="store_true", help="the program is a module")
    run.add_argument("program", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    mpiexec = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")
    if mpiexec is None:
        sys.exit(f"shardwise: found no mpiexec. {NO_MPI_ADVICE}")
    for name in THREAD_VARIABLES:
        os.environ.setdefault(name, str(max(1, len(os.sched_getaffinity(0)) // options.n)))
    os.execv(mpiexec, [mpiexec, "-n", str(options.n), sys.executable, *["-m"] * options.m, *options.program])
