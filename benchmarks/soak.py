"""Mixed ops with ever new shapes, to show that memory, caches and communicators stay bounded.

shardwise run -n 4 -m benchmarks.soak [OPS]
"""

from __future__ import annotations

import gc
import resource
import sys
from collections.abc import Iterator

import numpy as np

import shardwise as sw
from shardwise.comm.mpi_transport import mpi_transport
from shardwise.runtime import dispatch

OPS_A_ROUND = 10
# The caches have filled well before half of a full run.
ALLOWED_GROWTH = 1.05


def rounds(seed: int = 0) -> Iterator[None]:
    """Endless rounds of ops, each checked against NumPy."""
    rng = np.random.default_rng(seed)
    size = sw.world_size()
    while True:
        shape = (2, -1) if size % 2 == 0 and rng.integers(2) else (-1,)
        mesh = sw.ProcessMesh(rng.permutation(size).reshape(shape))
        choices = [sw.Replicate(), sw.Shard(0), sw.Shard(1)]
        first, second, third = ([choices[i] for i in rng.integers(3, size=mesh.ndim)] for _ in range(3))
        m, k, n = rng.integers(1, 200, size=3)
        a, b = rng.normal(size=(m, k)), rng.normal(size=(k, n))
        x = sw.shard_tensor(a, mesh, first)
        w = sw.shard_tensor(b, mesh, second, requires_grad=True)
        y = np.tanh((x @ w) * 0.1).reshard(third)
        y.T[::2].sum().backward()
        expected = np.tanh(a @ b * 0.1)
        sw.testing.assert_close(y.max(axis=0), expected.max(axis=0))
        slope = 0.1 * (1 - expected**2) * (np.arange(n) % 2 == 0)
        sw.testing.assert_close(w.grad, a.T @ slope)
        yield


def footprint() -> dict[str, int]:
    gc.collect()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "peak MiB": peak // (2**20 if sys.platform == "darwin" else 2**10),
        "objects": len(gc.get_objects()),
        "cached calls": len(dispatch._calls),
        "specs": len(sw.TensorSpec._interned),
        "communicators": len(mpi_transport().communicators),
    }


def main() -> None:
    ops = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    work, peaks = rounds(), []
    for tenth in range(1, 11):
        for _ in range(ops // OPS_A_ROUND // 10):
            next(work)
        now = footprint()
        peaks.append(now["peak MiB"])
        if sw.rank() == 0:
            print(f"{ops * tenth // 10:>9,} ops:", ", ".join(f"{n:,} {name}" for name, n in now.items()))
    if peaks[-1] > peaks[4] * ALLOWED_GROWTH:
        sys.exit(f"memory grew from {peaks[4]} MiB to {peaks[-1]} MiB in the second half")


if __name__ == "__main__":
    main()
