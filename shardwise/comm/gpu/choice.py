"""Which transport a group of ranks uses. They pool what they know once, so all choose alike."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardwise.backend.devices import module_for
from shardwise.comm.gpu.nccl import NcclTransport, load_nccl
from shardwise.comm.gpu.through_mpi import CudaAwareTransport, StagedTransport, mpi_is_cuda_aware
from shardwise.comm.mpi_transport import mpi_transport
from shardwise.comm.plan import Step
from shardwise.comm.world import world
from shardwise.errors import ArgumentError, CommError, ShardwiseError

if TYPE_CHECKING:
    from shardwise.comm.transport import Transport

VARIABLE = "SHARDWISE_GPU_TRANSPORT"
SETTINGS = ("auto", "nccl", "mpi", "staged")
# Each NCCL communicator holds buffers on the GPU. Further groups use the next best transport.
COMMUNICATOR_LIMIT = 32

_transports: dict[tuple[int, ...], Transport] = {}


class Facts(NamedTuple):
    """What one rank brings to the choice, as integers that can be sent."""

    setting: int
    gpu: int
    """Equal on ranks that share a GPU."""
    has_nccl: int
    has_room: int
    cuda_aware: int


def gpu_transport(step: Step) -> Transport:
    if step.group not in _transports:
        name = choose(_pooled_facts(step))
        if name == "nccl":
            _transports[step.group] = NcclTransport(step)
        else:
            _transports[step.group] = CudaAwareTransport() if name == "mpi" else StagedTransport()
    return _transports[step.group]


def choose(group: Sequence[Facts]) -> str:
    """The transport that was asked for, or the best that all of the group can use."""
    asked = sorted({SETTINGS[rank.setting] for rank in group})
    if len(asked) > 1:
        raise CommError(f"{VARIABLE} differs between ranks ({', '.join(asked)}); set it alike on all")
    obstacles = _obstacles(group)
    if asked == ["auto"]:
        return next(name for name in SETTINGS[1:] if name not in obstacles)
    if asked[0] in obstacles:
        raise CommError(f"{VARIABLE}={asked[0]} cannot be used: {obstacles[asked[0]]}; or unset it")
    return asked[0]


def _obstacles(group: Sequence[Facts]) -> dict[str, str]:
    found = {}
    if not all(rank.has_nccl for rank in group):
        found["nccl"] = "CuPy cannot load NCCL; install nvidia-nccl-cu12 or nvidia-nccl-cu13"
    elif len({rank.gpu for rank in group}) < len(group):
        found["nccl"] = "ranks share a GPU; start no more ranks on a node than it has GPUs"
    elif not all(rank.has_room for rank in group):
        found["nccl"] = f"a rank is already in {COMMUNICATOR_LIMIT} groups; use fewer meshes"
    if not all(rank.cuda_aware for rank in group):
        found["mpi"] = "the MPI library does not say that it is CUDA-aware; load one that is"
    return found


def _own_facts() -> Facts:
    setting = os.environ.get(VARIABLE) or "auto"
    if setting not in SETTINGS:
        raise ArgumentError(f"{VARIABLE} is one of {', '.join(SETTINGS)}, not {setting!r}")
    host = os.environ.get("NCCL_HOSTID") or world().mpi.Get_processor_name()
    place = f"{host} {module_for('cuda').cuda.Device().pci_bus_id}"
    return Facts(
        setting=SETTINGS.index(setting),
        gpu=int.from_bytes(hashlib.blake2b(place.encode(), digest_size=7).digest()),
        has_nccl=load_nccl() is not None,
        has_room=sum(isinstance(known, NcclTransport) for known in _transports.values()) < COMMUNICATOR_LIMIT,
        cuda_aware=mpi_is_cuda_aware(),
    )


def _pooled_facts(step: Step) -> list[Facts]:
    own = np.array(_own_facts(), np.int64)
    theirs = {peer: np.empty_like(own) for peer in step.group if peer != step.rank}
    mpi_transport().exchange(step, [(peer, own, facts) for peer, facts in theirs.items()])
    return [Facts(*facts.tolist()) for facts in (own, *theirs.values())]


def describe() -> dict[str, str]:
    """This rank's GPU and the transports that it can use, for `shardwise doctor`. It never communicates."""
    try:
        cupy, own = module_for("cuda"), _own_facts()
    except ShardwiseError as error:
        return {"GPU": f"not usable: {error}"}
    runtime, number = cupy.cuda.runtime, cupy.cuda.Device().id
    name = runtime.getDeviceProperties(number)["name"].decode()

    def chosen_with(other_gpu: int) -> str:
        try:
            return choose([own, own._replace(gpu=other_gpu)])
        except CommError as error:
            return f"none: {error}"

    return {
        "CuPy": cupy.__version__,
        "GPU": f"{name} (number {number} of {runtime.getDeviceCount()} visible)",
        "NCCL": str(load_nccl().get_version()) if own.has_nccl else "not installed",
        "CUDA-aware MPI": "yes" if own.cuda_aware else "no",
        "GPU transport": chosen_with(own.gpu + 1),
        "GPU transport on a shared GPU": chosen_with(own.gpu),
    }
