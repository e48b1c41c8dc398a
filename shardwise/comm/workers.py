"""A process that a rank starts is no rank. It knows its parent's place in the job, and never touches MPI."""

from __future__ import annotations

import os
import signal
import sys
from typing import Any, NamedTuple, NoReturn

from shardwise.errors import CommError

PARENT_VARIABLE = "SHARDWISE_PARENT_RANK"


class Parent(NamedTuple):
    pid: int
    rank: int
    size: int
    local_rank: int
    local_size: int


def tell_workers(parent: Parent) -> None:
    os.environ[PARENT_VARIABLE] = " ".join(map(str, parent))


def spawning_rank() -> Parent | None:
    """The rank for which multiprocessing started this process, if it did. Other programs inherit the variable
    too, but may be jobs of their own.
    """
    processes = sys.modules.get("multiprocessing.process")
    if PARENT_VARIABLE not in os.environ or processes is None:
        return None
    parent = Parent(*map(int, os.environ[PARENT_VARIABLE].split()))
    if getattr(processes.current_process(), "_inheriting", False):
        _end_the_rank_on_refusal(parent)
    elif processes.parent_process() is None:
        return None
    return parent


class NoRankError(CommError):
    """A transfer in a rank's child process."""


def refuse(rank: int) -> NoReturn:
    raise NoRankError(
        f"this process was started by rank {rank} and is no rank itself, so it cannot make transfers; hand "
        "workers plain arrays (x.local, x.numpy()), and keep the ranks' work under "
        '`if __name__ == "__main__":`'
    )


class AbsentMpi:
    """Stands in for mpi4py's module and for a communicator."""

    def __init__(self, parent: Parent) -> None:
        self.rank, self.size = parent.rank, parent.size

    def __getattr__(self, name: str) -> NoReturn:
        refuse(self.rank)


def _end_the_rank_on_refusal(parent: Parent) -> None:
    """A pool would start new workers for ever in place of those that fail to import the program."""
    earlier = sys.excepthook

    def hook(kind: Any, error: BaseException, trace: Any) -> None:
        earlier(kind, error, trace)
        if isinstance(error, NoRankError):
            sys.stderr.flush()
            os.kill(parent.pid, signal.SIGTERM)

    sys.excepthook = hook
