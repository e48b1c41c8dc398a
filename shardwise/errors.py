"""Every error derives from ShardwiseError and from the built-in that NumPy would raise."""

from typing import NoReturn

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


class GatherWarning(UserWarning):
    """A large tensor was gathered on every rank, because some code asked for a plain array."""


class LostWriteWarning(UserWarning):
    """A write to what would be a view in NumPy did not reach the original."""


class LostGradientWarning(UserWarning):
    """A tensor seems to be computed from another through plain arrays, where no gradient passes."""


_OWN_KINDS: dict[type, type[Exception]] = {
    OverflowError: RangeError,
    TypeError: DTypeError,
    ValueError: ArgumentError,
}


def raise_as_own(error: Exception, context: str) -> NoReturn:
    """Raise one of NumPy's plain errors as a ShardwiseError of the same kind, and any other as it is."""
    if type(error) in _OWN_KINDS:
        raise _OWN_KINDS[type(error)](f"{context}: {error}") from error
    raise error
