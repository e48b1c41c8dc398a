"""The job of `slow_link`. Arguments: a file for samples, a pattern, an optimizer, and perhaps "torch"."""

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import shardwise as sw
from benchmarks.slow_link import PEERS
from benchmarks.timing import Trial, comm, race

BLOCKS, WIDTH, HIDDEN, TOKENS, RATE = 6, 512, 1024, 1024, 1e-3

_rng = np.random.default_rng(0)
WEIGHTS = [
    [_rng.standard_normal(shape, np.float32) / 64 for shape in ((WIDTH, HIDDEN), (HIDDEN, WIDTH))]
    for _ in range(BLOCKS)
]
BATCH = _rng.standard_normal((comm.size, TOKENS, WIDTH), np.float32)


def ours(optimizer_name: str, wrap: Callable, is_sharded: bool, is_alone: bool = False) -> Trial:
    mesh = sw.ProcessMesh([comm.rank], ["dp"]) if is_alone else sw.init_mesh((-1,), ["dp"])
    blocks = [[sw.shard_tensor(w, mesh, requires_grad=True) for w in pair] for pair in WEIGHTS]
    if is_sharded:
        sw.nn.fully_shard(blocks)
    optimizer = getattr(sw.optim, optimizer_name)([w for pair in blocks for w in pair], lr=RATE)
    batch = sw.shard_tensor(BATCH[comm.rank] if is_alone else np.vstack(BATCH), mesh, [sw.Shard(0)])

    @wrap
    def step() -> None:
        x = batch
        for up, down in blocks:
            x = x + sw.relu(x @ up) @ down
        (x * x).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return Trial(step, None if is_alone else lambda _: blocks[0][0].numpy() - WEIGHTS[0][0])


def with_torch(optimizer_name: str, is_sharded: bool) -> Trial:
    import torch
    from torch.distributed.fsdp import fully_shard

    class Block(torch.nn.Module):
        def __init__(self, pair: list[np.ndarray]) -> None:
            super().__init__()
            self.up, self.down = (torch.nn.Parameter(torch.tensor(w)) for w in pair)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + torch.relu(x @ self.up) @ self.down

    if not torch.distributed.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = f"cable{comm.rank}"
        torch.distributed.init_process_group(
            "gloo", "tcp://10.77.0.1:29500", rank=comm.rank, world_size=comm.size
        )
    model = blocks = torch.nn.Sequential(*map(Block, WEIGHTS))
    if is_sharded:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (comm.size,))
        for module in (*blocks, blocks):
            fully_shard(module, mesh=mesh)
    else:
        # With the default of 25 MiB, the whole model would be one bucket and could not overlap.
        model = torch.nn.parallel.DistributedDataParallel(
            blocks, bucket_cap_mb=4, gradient_as_bucket_view=True
        )
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), lr=RATE, fused=True)
    batch = torch.tensor(BATCH[comm.rank])

    def step() -> None:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def change(_: None) -> np.ndarray:
        up = blocks[0].up
        return (up.full_tensor() if is_sharded else up).detach().numpy() - WEIGHTS[0][0]

    return Trial(step, change)


def main() -> None:
    path, pattern, optimizer, *peers = sys.argv[1:]
    # A host's threads share its one core.
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[comm.rank]])
    results = []
    for work in (work for work in PEERS if re.search(pattern, work)):
        is_sharded = work == "fully sharded"
        trials = {
            "arithmetic": ours(optimizer, sw.compile, False, is_alone=True),
            "compiled": ours(optimizer, sw.compile, is_sharded),
            "eager": ours(optimizer, lambda step: step, is_sharded),
        }
        results += race(work, trials | ({PEERS[work]: with_torch(optimizer, is_sharded)} if peers else {}))
    if comm.rank == 0:
        Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
