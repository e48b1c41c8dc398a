"""Every error derives from ShardwiseError and from the built-in that NumPy would raise."""

import numpy as np


class ShardwiseError(Exception):
    """Base class of all errors that shardwise raises."""


class ArgumentError(ShardwiseError, ValueError):
    """An argument has a value that the function does not take."""


class ShapeError(ShardwiseError, ValueError):
    """Shapes do not fit together."""


class LayoutError(ShardwiseError, ValueError):
    """A mesh, placement or device does not fit the tensor or the job."""


class AxisError(ShardwiseError, np.exceptions.AxisError):
    """An axis that the tensor does not have."""


class DTypeError(ShardwiseError, TypeError):
    """A dtype, or a Python type, that the operation does not take."""


class IndexingError(ShardwiseError, IndexError):
    """An index or id that is out of range or malformed."""


class RangeError(ShardwiseError, OverflowError):
    """A number that the dtype cannot hold."""


class UsageError(ShardwiseError, RuntimeError):
    """A call that is not allowed in the present state."""


class CommError(ShardwiseError, RuntimeError):
    """MPI is missing, or ranks disagree or cannot reach each other."""


class FallbackWarning(UserWarning):
    """A function without a rule gathered its inputs on every rank."""
