"""Compiled steps that go wrong with transfers in flight, for test_faults_in_flight.py."""

import os
import signal
import sys
import threading
import time

import shardwise as sw
from shardwise import Replicate, Shard
from shardwise.comm import background
from shardwise.comm.world import world
from shardwise.graph.passes import schedule
from shardwise.runtime.dispatch import declare
from shardwise.runtime.interpreter import EAGER
from shardwise.runtime.mode import switched
from tests.launch.jobs import eventually

schedule.OVERLAPPED_FROM_WORK = 1
sw.configure(overlap=True)
mesh = sw.init_mesh()
acts = {}


@declare("act", "i->i")
def act(block, *, when):
    if when == "between" and sw.rank() == 0:
        print("in flight:", len(background.in_flight))
    acts.get((sw.rank(), when), int)()
    return block + 1


@sw.compile
def step(x, y):
    first = (x + 1).reshard([Replicate()])
    y = act(y, when="before")
    second = (x + y.sum()).reshard([Replicate()])  # the second
    third = (x * y.sum()).reshard([Replicate()])
    return act(y, when="between"), first, second, third


def run(act=None, rank=1, when="before"):
    acts[rank, when] = act or int
    step(sw.ones(6, mesh, [Shard(0)]), sw.ones(2, mesh))


def fail():
    raise MemoryError("no room")


def gather_instead():
    with switched(interpreter=EAGER):
        sw.ones(8, mesh, [Shard(0)]).numpy()


def raises():
    run(fail)


def all_raise():
    run(fail, sw.rank(), "between")


def exits():
    run(lambda: sys.exit(3))


def leaves_the_step_alone():
    try:
        run(fail)
    except MemoryError:
        return


def disagrees():
    run(gather_instead)


def is_killed():
    run(lambda: os.kill(os.getpid(), signal.SIGKILL))


def is_busy():
    sw.configure(warn_after=0.4, timeout=1)
    acts[0, "between"] = lambda: time.sleep(600)
    run(lambda: time.sleep(600))


def is_interrupted():
    acts[1, "before"] = lambda: time.sleep(600)
    run(lambda: signal.raise_signal(signal.SIGINT), 0, "between")


def uses_two_threads():
    def in_another_thread():
        eventually(lambda: world().watch.swaps[1] == 3)
        thread = threading.Thread(target=lambda: sw.ones(8, mesh, [Shard(0)]).numpy())
        thread.start()
        thread.join()

    acts[1, "before"] = lambda: time.sleep(600)
    run(in_another_thread, 0, "between")


def embedded():
    sw.init(abort_on_error=False)
    for act in (gather_instead, None):
        try:
            run(act)
        except sw.ShardwiseError as error:
            print("caught:", str(error).splitlines()[0])


globals()[sys.argv[1]]()
