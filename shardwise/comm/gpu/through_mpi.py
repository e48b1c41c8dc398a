"""Device arrays over MPI: as they are where the library can read GPU memory, else by way of the host."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any, NoReturn

import numpy as np

from shardwise.backend.devices import Array, module_for
from shardwise.comm.mpi_transport import mpi_transport
from shardwise.comm.plan import Step
from shardwise.comm.waiting import Swaps
from shardwise.comm.world import world


@cache
def mpi_is_cuda_aware() -> bool:
    """What the library says of itself. Any other crashes on a device pointer."""
    # A symbol looked up through mpi4py's extension is found in the MPI library that it links.
    query = getattr(ctypes.CDLL(world().mpi.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


class _ExchangeOnly:
    """The executor builds every collective from exchanges, and reduces on the GPU."""

    def offers(self, step: Step) -> bool:
        return False

    def _not_offered(self, step: Step, *_: Any, **__: Any) -> NoReturn:
        raise AssertionError(f"{step.kind} was not offered")

    all_reduce = reduce_scatter = all_gather = _not_offered


class CudaAwareTransport(_ExchangeOnly):
    def exchange(self, step: Step, swaps: Swaps) -> None:
        # MPI knows no streams. Earlier kernels may still write what is sent, or read memory that is filled.
        module_for("cuda").cuda.get_current_stream().synchronize()
        mpi_transport().exchange(step, [(peer, _bytes(sent), _bytes(filled)) for peer, sent, filled in swaps])


class StagedTransport(_ExchangeOnly):
    def exchange(self, step: Step, swaps: Swaps) -> None:
        stream = module_for("cuda").cuda.get_current_stream()
        # Peers often get the same array, which leaves the GPU once.
        copies = {id(outgoing): outgoing for _, outgoing, _ in swaps}
        for key, outgoing in copies.items():
            if (data := _bytes(outgoing)) is not None:
                data = data.get(out=_pinned(data.size), blocking=False)
            copies[key] = data
        places = [_bytes(incoming) for _, _, incoming in swaps]
        arrivals = [None if place is None else _pinned(place.size) for place in places]
        stream.synchronize()
        on_host = zip(swaps, arrivals, strict=True)
        mpi_transport().exchange(step, [(peer, copies[id(sent)], room) for (peer, sent, _), room in on_host])
        for place, arrived in zip(places, arrivals, strict=True):
            if place is not None:
                place.set(arrived)
        # The pinned buffers go back to CuPy's pool on return, so the copies must have read them.
        stream.synchronize()


def _bytes(array: Array | None) -> Array | None:
    return None if array is None or not array.size else array.reshape(-1).view(np.uint8)


def _pinned(nbytes: int) -> np.ndarray:
    return np.frombuffer(module_for("cuda").cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)
