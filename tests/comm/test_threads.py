"""Threads and worker processes give the right sums or a clear error."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shardwise as sw
from shardwise.comm.world import world
from tests.launch.jobs import run, with_mpiexec

JOB = Path(__file__).with_name("threaded_job.py")


def job(*words, **variables):
    return run(with_mpiexec(2, JOB, *words), **variables)


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@pytest.mark.ranks(3)
def test_one_thread_at_a_time_works_whichever_ranks_take_part(mesh, monkeypatch):
    # The tests that follow in this job are to take the usual path again.
    monkeypatch.setattr(world().watch, "usual_thread", world().watch.usual_thread)
    sums = []

    def add_up(mesh=mesh):
        if sw.rank() in mesh:
            sums.append(float(sw.shard_tensor(np.arange(5.0), mesh, [sw.Shard(0)]).sum()))

    for _ in range(sw.rank()):
        in_thread(lambda: None)
    add_up()
    in_thread(add_up)
    in_thread(add_up)
    add_up()
    in_thread(lambda: add_up(sw.ProcessMesh([0, 1])))
    add_up()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for turn in range(4):
            (one, other)[(turn + sw.rank()) % 2].submit(add_up).result()
    add_up()
    assert sums == [10] * (10 + (sw.rank() < 2))


@pytest.mark.slow
def test_overlapping_transfers_end_the_job():
    status, output = job("overlap")
    assert status != 0
    assert "two threads of rank 0 make transfers at once" in output
    assert "got" not in output


@pytest.mark.slow
def test_so_do_turns_in_different_orders():
    status, output = job("opposite_orders")
    assert status != 0
    assert "after a thread that was started later" in output


@pytest.mark.slow
def test_a_live_thread_does_not_hide_an_exit():
    status, output = job("exits_beside_a_thread")
    assert status != 0
    assert "rank 1 finished early" in output
    assert "bad" in output


@pytest.mark.slow
def test_a_thread_may_go_on_after_the_main_one():
    assert job("outlives_the_main_thread") == (0, "got 15.0\n" * 2)


@pytest.mark.slow
def test_workers_know_their_rank_and_make_no_transfers():
    methods = ["fork", "spawn", "forkserver"]
    status, output = job("pools", *methods)
    assert status == 0, output
    for method in methods:
        for rank in range(2):
            assert f"{method} this process was started by rank {rank} and is no rank" in output


@pytest.mark.slow
def test_a_worker_that_cannot_import_the_program_ends_the_job():
    status, output = job("pools", "spawn", READS_ON_IMPORT="1")
    assert status != 0
    assert 'if __name__ == "__main__"' in output


@pytest.mark.slow
def test_a_forked_child_fails_and_leaves_its_parent_alone():
    status, output = job("forks")
    assert status == 0, output
    assert output.count("is no rank itself") == output.count("got 15.0") == 2
