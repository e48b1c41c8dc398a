"""Transfers on a stream of their own, beside the kernels. The host waits for neither."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from shardwise.backend.devices import module_for


@cache
def transfer_stream() -> Any:
    return module_for("cuda").cuda.Stream(non_blocking=True)


class StreamFlight:
    """Queues `transfer` behind the kernels that are queued so far.

    CuPy hands freed memory out again only on the stream that first took it. So a result's memory is next
    written by a later transfer, which likewise follows the kernels that read it.
    """

    def __init__(self, transfer: Callable[[], Any]) -> None:
        self._kernels, stream = module_for("cuda").cuda.get_current_stream(), transfer_stream()
        self._transfer: Any = transfer
        """It holds the operands, whose memory kernels could otherwise take."""
        self._result = None
        stream.wait_event(self._kernels.record())
        try:
            with stream:
                self._result = transfer()
        finally:
            self._end = stream.record()

    def finish(self) -> Any:
        """Later kernels follow the transfer."""
        result, transfer, self._result, self._transfer = self._result, self._transfer, None, None
        if transfer is not None:
            self._kernels.wait_event(self._end)
        return result

    __del__ = finish
