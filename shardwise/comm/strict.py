"""Strict mode's check that ranks which claim to hold the same data do."""

from __future__ import annotations

import hashlib

import numpy as np

from shardwise.backend.devices import Array, to_device
from shardwise.comm.diagnosis import name_ranks
from shardwise.comm.execute import run_steps
from shardwise.comm.plan import Transfer, plan_transfer
from shardwise.comm.settings import settings
from shardwise.comm.world import rank
from shardwise.errors import CommError
from shardwise.layout import DistAttr, TensorSpec

_DIGEST_BYTES = 16


def check_replicas(block: Array, attr: DistAttr, what: str) -> None:
    """In strict mode, raise on all ranks of the mesh unless blocks that `attr` calls replicas are equal."""
    mesh = attr.mesh
    if not settings.strict or rank() not in mesh or not attr.has_replicas:
        return
    distinct = [*attr.sharded_dims, *attr.partial]
    digests = dict(zip(mesh.ranks, _gathered(_digest(block), attr), strict=True))
    firsts: dict[int, int] = {}
    for member in mesh.ranks:
        first = firsts.setdefault(mesh.index(member, distinct), member)
        if digests[member] != digests[first]:
            replicas = [r for r in mesh.ranks if mesh.index(r, distinct) == mesh.index(first, distinct)]
            odd = name_ranks(r for r in replicas if digests[r] != digests[first])
            raise CommError(
                f"{what} is declared replicated, but differs between rank {first} and {odd}; give all "
                "ranks the same seed and data, or send one rank's with sw.shard_tensor(..., src=0)"
            )


def _digest(block: Array) -> bytes:
    array = np.asarray(to_device(block, "cpu"))
    if array.dtype in (np.longdouble, np.clongdouble):
        array = array.astype(np.complex128)  # their padding bytes are arbitrary
    digest = hashlib.blake2b(repr((array.shape, array.dtype)).encode(), digest_size=_DIGEST_BYTES)
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()


def _gathered(digest: bytes, attr: DistAttr) -> list[bytes]:
    mesh = attr.mesh
    spec = TensorSpec((mesh.size(), _DIGEST_BYTES), DistAttr(mesh, [list(range(mesh.ndim)), -1]), np.uint8)
    steps = plan_transfer(Transfer(spec, DistAttr.replicated(mesh, 2)), rank())
    table = run_steps(steps, np.frombuffer(digest, np.uint8)[None], None)
    assert table is not None
    return [row.tobytes() for row in table]
