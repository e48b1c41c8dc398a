"""Ranks add up their ones. With an argument, rank 1 fails in the way that it names."""

import os
import signal
import sys

fault = sys.argv[1] if sys.argv[1:] and os.environ["SLURM_PROCID"] == "1" else None
if fault == "exits before import":
    sys.exit(0)

import shardwise as sw  # noqa: E402

if fault == "raises before start":
    raise ValueError("no such data")
mesh = sw.init_mesh()
if fault == "raises":
    raise ValueError("no such data")
if fault == "is killed":
    os.kill(os.getpid(), signal.SIGKILL)
total = sw.ones(6, mesh, [sw.Shard(0)]).sum().item()
print(f"rank {sw.rank()} of {sw.world_size()} has {total}")
print(f"rank {sw.rank()} complains", file=sys.stderr)
