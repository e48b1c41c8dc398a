"""`numpy.linalg`, for the arrays of `shardwise.numpy`."""

from typing import TYPE_CHECKING, Any

import numpy.linalg

from shardwise.numpy.namespace import mirror

mirror(numpy.linalg, globals())

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
