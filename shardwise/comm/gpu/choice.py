"""Which transport a group of ranks uses. They pool what they know once, so all choose alike."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardwise.backend.devices import module_for
from shardwise.comm.diagnosis import name_ranks
from shardwise.comm.gpu.nccl import START_ADVICE, NcclTransport, load_nccl
from shardwise.comm.gpu.through_mpi import CudaAwareTransport, StagedTransport, mpi_is_cuda_aware
from shardwise.comm.mpi_transport import mpi_transport
from shardwise.comm.plan import Step
from shardwise.comm.world import world
from shardwise.errors import ArgumentError, CommError, ShardwiseError

if TYPE_CHECKING:
    from shardwise.comm.transport import Transport

VARIABLE = "SHARDWISE_GPU_TRANSPORT"
SETTINGS = ("auto", "nccl", "mpi", "staged")
REDUCE_VARIABLE = "SHARDWISE_NCCL_REDUCE"
REDUCE_SETTINGS = ("float32", "16bit")
# Each NCCL communicator holds buffers on the GPU. Further groups use the next best transport.
COMMUNICATOR_LIMIT = 32

_transports: dict[tuple[int, ...], Transport] = {}


class Facts(NamedTuple):
    """What one rank brings to the choice, as integers that can be sent."""

    setting: int
    reduce_setting: int
    gpu: int
    """Equal on ranks that share a GPU."""
    has_nccl: int
    has_room: int
    cuda_aware: int


def gpu_transport(step: Step) -> Transport:
    if step.group not in _transports:
        _transports[step.group] = _start(step, _pooled_facts(step))
    return _transports[step.group]


def _start(step: Step, group: Sequence[Facts]) -> Transport:
    name = choose(group)
    if name == "nccl":
        nccl = NcclTransport(step.group, widens=REDUCE_SETTINGS[group[0].reduce_setting] == "float32")
        if nccl.start(step):
            return nccl
        name = choose(group, nccl_failed=True)
        if step.rank == step.group[0]:
            world().watch.say(
                f"shardwise: NCCL does not work for {name_ranks(step.group)}, so they use the slower "
                f"transport {name!r}. {START_ADVICE}"
            )
    return CudaAwareTransport() if name == "mpi" else StagedTransport()


def choose(group: Sequence[Facts], nccl_failed: bool = False) -> str:
    """The transport that was asked for, or the best that all of the group can use."""
    asked = sorted({SETTINGS[rank.setting] for rank in group})
    if len(asked) > 1:
        raise CommError(f"{VARIABLE} differs between ranks ({', '.join(asked)}); set it alike on all")
    if len({rank.reduce_setting for rank in group}) > 1:
        raise CommError(f"{REDUCE_VARIABLE} differs between ranks; set it alike on all")
    obstacles = _obstacles(group) | ({"nccl": f"it fails to start. {START_ADVICE}"} if nccl_failed else {})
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


def _setting(variable: str, choices: Sequence[str]) -> int:
    setting = os.environ.get(variable) or choices[0]
    if setting not in choices:
        raise ArgumentError(f"{variable} is one of {', '.join(choices)}, not {setting!r}")
    return choices.index(setting)


def _own_facts() -> Facts:
    # NCCL tells hosts apart by this variable, where it is set.
    host = os.environ.get("NCCL_HOSTID") or world().mpi.Get_processor_name()
    place = f"{host} {module_for('cuda').cuda.Device().pci_bus_id}"
    return Facts(
        setting=_setting(VARIABLE, SETTINGS),
        reduce_setting=_setting(REDUCE_VARIABLE, REDUCE_SETTINGS),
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
        "NCCL": str(load_nccl().get_version())
        if own.has_nccl
        else "not installed; `pip install nvidia-nccl-cu12`, or -cu13",
        "CUDA-aware MPI": "yes" if own.cuda_aware else "no",
        "GPU transport": chosen_with(own.gpu + 1),
        "GPU transport on a shared GPU": chosen_with(own.gpu),
    }
