"""Programs with threads and worker processes, for test_threads.py: `python threaded_job.py NAME`."""

import multiprocessing
import os
import sys
import threading
import time

import numpy as np

import shardwise as sw
from shardwise.comm.world import world

mesh = sw.init_mesh()
x = sw.shard_tensor(np.arange(6.0), mesh, [sw.Shard(0)])


def total(factor=1):
    return float((x * factor).sum())


def overlap():
    """Rank 1 holds back until rank 0's second thread has run into its first."""
    first = threading.Thread(target=total)
    if sw.rank() == 0:
        first.start()
        while not world().watch.swaps[1]:
            time.sleep(0.01)
        print("got", total(2))
    else:
        time.sleep(600)


def opposite_orders():
    turns = [threading.Event(), threading.Event()]

    def work(index):
        turns[index].wait()
        total(index + 1)
        turns[1 - index].set()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    turns[sw.rank()].set()
    for thread in threads:
        thread.join()


def exits_beside_a_thread():
    if sw.rank() == 1:
        threading.Thread(target=threading.Event().wait).start()
        raise SystemExit("bad")
    total()


def outlives_the_main_thread():
    def work():
        time.sleep(0.8 * sw.rank())
        print("got", total())

    threading.Thread(target=work).start()


def place(_):
    return sw.rank(), sw.world_size(), x.local.tolist()


def pools():
    for method in sys.argv[2:]:
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(place, [0]) == [place(0)]
            try:
                pool.map(total, [2])
            except sw.ShardwiseError as error:
                print(method, error)
        assert total() == 15


def forks():
    for end, status in [(total, 1), (lambda: sys.exit(3), 3), (sys.exit, 0)]:
        if not os.fork():
            end()
        assert os.waitstatus_to_exitcode(os.wait()[1]) == status
    print("got", total())


if sys.argv[1] == "pools" and os.environ.get("READS_ON_IMPORT"):
    total()

if __name__ == "__main__":
    globals()[sys.argv[1]]()
