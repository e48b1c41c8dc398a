"""NCCL never finishes starting on rank 0, or a transfer never ends on rank 1."""

import ctypes
import sys
import time

import pytest

import shardwise as sw
from shardwise.comm.gpu.nccl import NcclTransport
from tests import strict_cupy

fault = sys.argv[1]
gpu = strict_cupy.install(pytest.MonkeyPatch(), count=2)
sw.init(abort_on_error="no abort" not in fault)
x = sw.ones(8, sw.init_mesh(), [sw.Shard(0)], device="cuda")


def for_ever():
    # As CuPy does, the call holds the GIL.
    ctypes.PyDLL(None).pause()


if fault == "start":
    # On a busy machine the other rank may be late, so the timeout is short only from NCCL's first use on.
    start = NcclTransport.start
    NcclTransport.start = lambda *given: sw.configure(timeout=1800 if sw.rank() else 2) or start(*given)
    strict_cupy.nccl.get_unique_id = for_ever
x.numpy()
gpu.is_stalled = sw.rank() == 1
y = x.reshard([sw.Replicate()])
sw.configure(timeout=2)
while gpu.is_stalled and not gpu.calls["abort"]:
    time.sleep(0.05)
y.numpy()
