"""Which rank holds which block of a tensor, and the checks that ranks mean the same by it."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from shardwise.backend.devices import Array
from shardwise.comm.world import rank
from shardwise.errors import ArgumentError
from shardwise.io.agreement import Job, first_said, gathered
from shardwise.io.stored import host_bytes
from shardwise.layout import ProcessMesh, TensorSpec, parts
from shardwise.runtime.access import block_of, spec_of
from shardwise.runtime.origins import sending_from
from shardwise.runtime.tensor import DistTensor


def cuts_of(spec: TensorSpec) -> list[list[int]]:
    """For each axis, where its parts start, and then its length."""
    return [
        [0, *(part.stop for part in parts(length, spec.attr.part_count(axis)))]
        for axis, length in enumerate(spec.shape)
    ]


def replicas_of(mesh: ProcessMesh, distinct: Sequence[int]) -> np.ndarray:
    """The ranks, with a column for each place along the `distinct` mesh dims and a row for each replica."""
    others = [dim for dim in range(mesh.ndim) if dim not in distinct]
    return mesh.grid.transpose([*others, *distinct]).reshape(-1, mesh.count(distinct))


def require_agreement(job: Job, tensors: Mapping[str, DistTensor], target: str = "") -> None:
    """Ranks that differ on the call would leave holes, and replicas that differ would lose all but one."""
    mine = [
        target or f"the path {job.path}",
        *(f"{n!r}, {spec_of(x)} on {x.mesh}" for n, x in tensors.items()),
    ]
    with sending_from(tensors.values()):
        job.on_all(_compare_calls, mine, first_said(mine))
    replicas = {
        name: replicas_of(x.mesh, [*x.dist_attr.sharded_dims, *x.dist_attr.partial])
        for name, x in tensors.items()
    }
    replicas = {name: ranks for name, ranks in replicas.items() if len(ranks) > 1}
    if replicas:
        sums = [job.attempt(_checksum, block_of(tensors[name])) or 0 for name in replicas]
        table = gathered(np.array(sums, np.uint32))
        job.agree()
        job.on_all(_compare_replicas, replicas, table)


def _compare_calls(mine: list[str], first: list[str]) -> None:
    for own, other in zip([*mine, "nothing more"], [*first, "nothing more"], strict=False):
        if own != other:
            raise ArgumentError(
                f"rank 0 passed {other}, but rank {rank()} passed {own}; all must make the same call"
            )


def _checksum(block: Array | None) -> int:
    if block is None:
        return 0
    if block.dtype in (np.longdouble, np.clongdouble):
        # Their padding bytes are arbitrary, so they count as two doubles: the value and what it misses.
        with np.errstate(all="ignore"):
            rounded = block.astype(np.complex128)
            block = np.stack([rounded, (block - rounded).astype(np.complex128)])
    return zlib.crc32(host_bytes(block).data)


def _compare_replicas(replicas: dict[str, np.ndarray], table: np.ndarray) -> None:
    for (name, ranks), sums in zip(replicas.items(), table.T, strict=True):
        for row, column in np.argwhere(sums[ranks] != sums[ranks[0]])[:1]:
            raise ArgumentError(
                f"{name!r} is replicated, but its replicas on ranks {ranks[0, column]} and "
                f"{ranks[row, column]} differ. A plain array counts as the same on all ranks: join each "
                "rank's own batch with sw.from_local(batch, mesh, [Shard(0)]), and give all ranks one seed. "
                "To keep rank 0's replica, save x.reshard(None, sw.ProcessMesh([0]))"
            )
