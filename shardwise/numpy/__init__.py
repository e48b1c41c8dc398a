"""NumPy's namespace, with large arrays split over all ranks: `import shardwise.numpy as np`."""

from typing import TYPE_CHECKING, Any

import numpy as _numpy

from shardwise.numpy import creation as _creation
from shardwise.numpy import fft, linalg, random  # noqa: F401
from shardwise.numpy.namespace import mirror as _mirror

mgrid, ogrid = _creation.Grid(sparse=False), _creation.Grid(sparse=True)
r_, c_ = _creation.Joiner(_numpy.r_, _numpy.concatenate), _creation.Joiner(_numpy.c_, _numpy.column_stack)

_mirror(_numpy, globals())

if TYPE_CHECKING:
    from numpy import ndarray

    def __getattr__(name: str) -> Any: ...

else:
    from shardwise.numpy.namespace import ndarray  # noqa: F401
