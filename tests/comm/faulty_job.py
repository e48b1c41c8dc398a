"""Programs that go wrong, for test_faults.py: `python faulty_job.py NAME`."""

import os
import signal
import sys
import time

import numpy as np

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.comm.environment import launched_as


def gather(mesh=None, length=6, dtype=float):
    return sw.shard_tensor(np.ones(length, dtype), mesh or sw.init_mesh(), [Shard(0)]).numpy()


def term(op="sum"):
    return sw.from_local(np.ones(6), sw.init_mesh(), [Partial(op)], shape=(6,))


def raises():
    if sw.rank() == 1:
        raise ValueError("bad batch")
    gather()


def raises_while_others_compute():
    if sw.rank() == 1:
        raise ValueError("bad batch")
    time.sleep(600)


def raises_before_mpi_starts():
    if launched_as()[0] == 1:
        raise FileNotFoundError("data.npy")
    gather()


def all_raise():
    # As error trackers and traceback formatters do.
    earlier = sys.excepthook
    sys.excepthook = lambda *error: earlier(*error)
    gather()
    raise ValueError("the same everywhere")


def all_raise_before_mpi_starts():
    raise ValueError("the same everywhere")


def exits():
    if sw.rank() == 1:
        sys.exit(3)
    time.sleep(600)


def all_exit_with_a_message():
    gather()
    sys.exit("no such file: corpus.txt")


def returns_early():
    if sw.rank() != 1:
        gather()


def raises_system_exit():
    if sw.rank() == 1:
        raise SystemExit(3)
    gather()


def finalizes_early():
    if sw.rank() == 1:
        sys.modules["mpi4py.MPI"].Finalize()
    else:
        gather()


def is_killed():
    if sw.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    gather()


def finishes_last():
    try:
        sys.exit(3)
    except SystemExit as caught:
        assert caught.code == 3
    if sw.rank() == 0:
        time.sleep(0.6)
    gather()
    if sw.rank() == 0:
        sw.configure(timeout=0.1)
        time.sleep(1)
        print("report written")


def reduces_and_gathers():
    if sw.rank() == 1:
        term().reshard([Replicate()])  # reduces
    else:
        gather()


def waits_in_a_ring():
    gather(sw.ProcessMesh(sorted([sw.rank(), (sw.rank() + 1) % 3])))


def is_busy():
    sw.init()  # MPI may take longer to start than the short timeout allows
    sw.configure(warn_after=0.4, timeout=1)
    if sw.rank() == 1:
        time.sleep(600)
    gather()


def keeps_running():
    gather()
    print("running", os.getpid())
    while True:
        time.sleep(0.01)
        gather()


def embedded():
    """Ranks 1 and 2 of an application use shardwise, without its hooks."""
    from mpi4py import MPI

    mine = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank > 0)
    if MPI.COMM_WORLD.rank > 0:
        anything = mine.irecv()
        sw.init(mine, abort_on_error=False)
        assert (sw.rank(), sw.world_size()) == (mine.rank, 2)
        assert sys.excepthook is sys.__excepthook__
        assert gather().sum() == 6
        mine.send("the application's own", 1 - mine.rank)
        assert anything.wait() == "the application's own"
        for length in (6 + sw.rank(), 6):
            try:
                gather(length=length)
            except sw.ShardwiseError as error:
                print("caught:", str(error).splitlines()[0])
    MPI.COMM_WORLD.Barrier()


def disagrees():
    """Each pair of ranks is a world of its own, and gets one thing wrong."""
    from mpi4py import MPI

    case = sys.argv[2 + MPI.COMM_WORLD.rank // 2]
    sw.init(MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank // 2), abort_on_error=False)
    mesh, odd = sw.init_mesh(), sw.rank()
    square = sw.shard_tensor(np.ones((4, 4)), mesh, [Shard(odd)])
    try:
        if case == "shape":
            gather(length=6 + 2 * odd)
        elif case == "dtype":
            gather(dtype=["f4", "i4"][odd])
        elif case == "layout":
            square.numpy()
        elif case == "reduction":
            term(["sum", "max"][odd]).numpy()
        elif case == "mesh":
            gather(sw.ProcessMesh([odd, 1 - odd]))
        elif case == "line":
            x = term()
            sw.configure(strict=True)
            if odd:
                x.numpy()
            else:
                x.numpy()
    except sw.ShardwiseError as error:
        with open(f"{case}.{odd}", "w") as file:
            file.write(str(error))


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[1]]())
