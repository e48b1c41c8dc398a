"""Device arrays over NCCL, on the compute stream: the host never waits for the GPU.

NCCL hangs or returns garbage when ranks disagree. So before each call the hosts swap empty MPI messages,
whose tags hold a digest of the request, and a disagreement is reported as it is on the CPU.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, cupy_major_version, module_for
from shardwise.backend.dtypes import HALF_FLOATS
from shardwise.comm.mpi_transport import mpi_transport
from shardwise.comm.plan import Step
from shardwise.comm.waiting import Swaps

_ID_BYTES = 128
# NCCL has no other dtypes, and only its sum and product follow NumPy: max and min need not keep NaN.
_REDUCIBLE = frozenset(
    ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64")
)
_REDUCTIONS = ("sum", "prod")


@cache
def load_nccl() -> Any:
    """CuPy's binding, or None where the library is not installed."""
    nccl = importlib.import_module("cupy.cuda.nccl")
    return nccl if nccl.available else None


class NcclTransport:
    """For one group. All of its ranks make it together, in their first step."""

    def __init__(self, step: Step) -> None:
        self.nccl, self.cuda = load_nccl(), module_for("cuda").cuda
        self.positions = {rank: position for position, rank in enumerate(step.group)}
        leader, *others = step.group
        # The id is a tuple of signed chars in CuPy 13 and bytes in 14.
        shared = np.empty(_ID_BYTES, np.int16)
        if step.rank == leader:
            shared[:] = list(self.nccl.get_unique_id())
            mpi_transport().exchange(step, [(peer, shared, None) for peer in others])
        else:
            mpi_transport().exchange(step, [(leader, None, shared)])
        unique_id = (bytes if cupy_major_version() >= 14 else tuple)(shared.tolist())
        self.comm = self.nccl.NcclCommunicator(len(step.group), unique_id, self.positions[step.rank])

    def exchange(self, step: Step, swaps: Swaps) -> None:
        mpi_transport().exchange(step, [(peer, None, None) for peer, _, _ in swaps])
        byte, stream = self.nccl.NCCL_UINT8, self._stream()
        self.nccl.groupStart()
        for peer, outgoing, incoming in swaps:
            if outgoing is not None and outgoing.size:
                self.comm.send(outgoing.data.ptr, outgoing.nbytes, byte, self.positions[peer], stream)
            if incoming is not None and incoming.size:
                self.comm.recv(incoming.data.ptr, incoming.nbytes, byte, self.positions[peer], stream)
        self.nccl.groupEnd()

    def offers(self, step: Step) -> bool:
        if step.kind == "all_gather":
            return _is_even(step, side=1)
        dtype = step.transfer.source.dtype
        if step.reduction not in _REDUCTIONS or dtype.name not in _REDUCIBLE:
            return False
        # NCCL rounds 16-bit floats at every hop; the executor adds more than two terms in float32.
        if dtype in HALF_FLOATS and len(step.group) > 2:
            return False
        return _is_even(step, side=0)

    def all_reduce(self, step: Step, term: Array, total: Array) -> None:
        self._reduce(self.comm.allReduce, step, term, total)

    def reduce_scatter(self, step: Step, terms: Array, total: Array, counts: Sequence[int]) -> None:
        self._reduce(self.comm.reduceScatter, step, terms, total)

    def all_gather(self, step: Step, block: Array, blocks: Array, counts: Sequence[int]) -> None:
        mpi_transport().all_agree(step)
        self.comm.allGather(
            block.data.ptr, blocks.data.ptr, block.nbytes, self.nccl.NCCL_UINT8, self._stream()
        )

    def _reduce(self, collective: Any, step: Step, terms: Array, total: Array) -> None:
        mpi_transport().all_agree(step)
        dtype, op = (
            getattr(self.nccl, f"NCCL_{name}".upper()) for name in (total.dtype.name, step.reduction)
        )
        collective(terms.data.ptr, total.data.ptr, total.size, dtype, op, self._stream())

    def _stream(self) -> int:
        return self.cuda.get_current_stream().ptr


def _is_even(step: Step, side: int) -> bool:
    """Whether the group's pieces of the old block (side 0) or the new one (1) all have one size, above 0.

    NCCL's collectives take no other. Every rank of the group sees the same sizes.
    """
    if step.keep is None or len(step.messages) != len(step.group) - 1:
        return False
    regions = [step.keep[side], *((message.send, message.receive)[side] for message in step.messages)]
    sizes = {0 if region is None else math.prod(map(_length, region)) for region in regions}
    return len(sizes) == 1 and sizes != {0}


def _length(cut: slice) -> int:
    return len(range(cut.start, cut.stop, cut.step or 1))
