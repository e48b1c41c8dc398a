"""What the executor needs from a way of moving bytes."""

from collections.abc import Callable, Sequence
from typing import Protocol

from shardwise.backend.devices import Array
from shardwise.comm.gpu.choice import describe, gpu_transport
from shardwise.comm.mpi_transport import mpi_transport
from shardwise.comm.plan import Step
from shardwise.comm.waiting import Swaps

__all__ = ["Exchange", "Transport", "describe", "exchanger", "transport_for"]

Exchange = Callable[[Swaps], None]


class Transport(Protocol):
    """All arrays are C-contiguous. `exchange` can do everything; the collectives are optional shortcuts."""

    def exchange(self, step: Step, swaps: Swaps) -> None:
        """For each (peer, outgoing, incoming), send one array and fill the other."""

    def offers(self, step: Step) -> bool:
        """Whether to use the collective for `step.kind`. All of the step's group must answer alike."""

    def all_reduce(self, step: Step, term: Array, total: Array) -> None: ...

    def reduce_scatter(self, step: Step, terms: Array, total: Array, counts: Sequence[int]) -> None:
        """`terms` is flat, with counts[i] elements for the i-th rank of the group."""

    def all_gather(self, step: Step, block: Array, blocks: Array, counts: Sequence[int]) -> None:
        """`blocks` is flat, and gets counts[i] elements from the i-th rank of the group."""


def transport_for(step: Step) -> Transport:
    """Ask only as the step runs: ranks on GPUs choose their transport together."""
    return mpi_transport() if step.transfer.source.device == "cpu" else gpu_transport(step)


def exchanger(step: Step) -> Exchange:
    """The `exchange` of the step's transport."""
    if step.transfer.source.device == "cpu":
        return mpi_transport().exchanger(step)
    return lambda swaps: gpu_transport(step).exchange(step, swaps)
