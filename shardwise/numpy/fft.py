"""`numpy.fft`, for the arrays of `shardwise.numpy`."""

from typing import TYPE_CHECKING, Any

import numpy.fft

from shardwise.numpy.namespace import mirror

mirror(numpy.fft, globals())

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
