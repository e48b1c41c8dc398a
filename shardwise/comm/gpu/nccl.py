"""Device arrays over NCCL, on the current stream: the host never waits for the GPU.

NCCL hangs or returns garbage when ranks disagree. So before each call the hosts swap empty MPI messages,
whose tags hold a digest of the request, and a disagreement is reported as it is on the CPU.
"""

from __future__ import annotations

import importlib
import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, cupy_major_version, module_for
from shardwise.backend.dtypes import HALF_FLOATS
from shardwise.comm.gpu.stalls import StallWatch
from shardwise.comm.mpi_transport import mpi_transport
from shardwise.comm.plan import Step
from shardwise.comm.waiting import Swaps
from shardwise.comm.watchdog import watched
from shardwise.comm.world import world

START_ADVICE = (
    "NCCL_DEBUG=WARN shows why. Under Slurm, tasks must see all of the job's GPUs on their node: ask for "
    "--gpus-per-node, not --gpus-per-task, or add --gpu-bind=none"
)

_ID_BYTES = 128
# NCCL has no other dtypes, and only its sum and product follow NumPy: max and min need not keep NaN.
_REDUCIBLE = frozenset(
    ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64")
)
_REDUCTIONS = ("sum", "prod")


@cache
def load_nccl() -> Any:
    """CuPy's binding, or None where the library is not installed."""
    # CuPy warns that it is missing, though ranks can do without.
    with warnings.catch_warnings(action="ignore"):
        nccl = importlib.import_module("cupy.cuda.nccl")
    return nccl if nccl.available else None


class NcclTransport:
    """For one group. All of its ranks make and `start` it together, in their first step."""

    def __init__(self, group: Sequence[int], widens: bool) -> None:
        self.nccl, self.cuda = load_nccl(), module_for("cuda").cuda
        self.positions = {rank: position for position, rank in enumerate(group)}
        # NCCL rounds 16-bit floats at every hop. Two terms make only one.
        self.widens = widens and len(group) > 2
        self.comm: Any = None

    def start(self, step: Step) -> bool:
        """Whether NCCL works for the whole group. It connects GPUs only on first use, so this tries a sum."""
        leader, *others = step.group
        # The id is a tuple of signed chars in CuPy 13 and bytes in 14.
        shared, trial = np.empty(_ID_BYTES, np.int16), module_for("cuda").zeros(1, np.float32)

        def make_id() -> None:
            if step.rank == leader:
                shared[:] = list(self.nccl.get_unique_id())

        def join() -> None:
            unique_id = (bytes if cupy_major_version() >= 14 else tuple)(shared.tolist())
            self.comm = self.nccl.NcclCommunicator(len(step.group), unique_id, self.positions[step.rank])

        def add_up() -> None:
            self._call(self.comm.allReduce, "sum", trial, trial)

        if not self._works_on_all(step, make_id):
            return False
        swaps = [(peer, shared, None) for peer in others] if step.rank == leader else [(leader, None, shared)]
        mpi_transport().exchange(step, swaps)
        if self._works_on_all(step, join) and self._works_on_all(step, add_up):
            self.stalls = StallWatch(self.cuda, self.comm)
            return True
        if self.comm is not None:
            self.comm.abort()
        return False

    def _works_on_all(self, step: Step, action: Callable[[], None]) -> bool:
        watch = world().watch
        try:
            with watched(step.rank, "NCCL to start", START_ADVICE, kills=watch.aborts):
                action()
        except self.nccl.NcclError as error:
            # At once, because the others may be stuck in NCCL until their timeout.
            watch.say(f"shardwise: NCCL failed on rank {step.rank}: {error}")
            return mpi_transport().all_agree(step, False)
        return mpi_transport().all_agree(step)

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
        self.stalls.expect(step)

    def offers(self, step: Step) -> bool:
        if step.kind == "all_gather":
            return _is_even(step, side=1)
        dtype = step.transfer.source.dtype
        return step.reduction in _REDUCTIONS and dtype.name in _REDUCIBLE and _is_even(step, side=0)

    def all_reduce(self, step: Step, term: Array, total: Array) -> None:
        self._reduce(self.comm.allReduce, step, term, total)

    def reduce_scatter(self, step: Step, terms: Array, total: Array, counts: Sequence[int]) -> None:
        self._reduce(self.comm.reduceScatter, step, terms, total)

    def all_gather(self, step: Step, block: Array, blocks: Array, counts: Sequence[int]) -> None:
        mpi_transport().all_agree(step)
        self.comm.allGather(
            block.data.ptr, blocks.data.ptr, block.nbytes, self.nccl.NCCL_UINT8, self._stream()
        )
        self.stalls.expect(step)

    def _reduce(self, collective: Any, step: Step, terms: Array, total: Array) -> None:
        mpi_transport().all_agree(step)
        if self.widens and total.dtype in HALF_FLOATS:
            wide = buffers.copy(terms, np.float32).reshape(-1)
            # NCCL reduces in place if the result lies where the rank's own term does.
            own = wide if wide.size == total.size else wide.reshape(-1, total.size)[self.positions[step.rank]]
            self._call(collective, step.reduction, wide, own)
            total[...] = own.reshape(total.shape)
        else:
            self._call(collective, step.reduction, terms, total)
        self.stalls.expect(step)

    def _call(self, collective: Any, reduction: str | None, terms: Array, total: Array) -> None:
        dtype, op = (getattr(self.nccl, f"NCCL_{name}".upper()) for name in (total.dtype.name, reduction))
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
