"""Arrays that stay in their file until they are sliced: those of h5py, Zarr and netCDF."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.comm.execute import run_steps
from shardwise.comm.plan import Transfer, plan_transfer
from shardwise.comm.world import rank
from shardwise.errors import DTypeError
from shardwise.layout import DistAttr, ProcessMesh, TensorSpec


class StoredVariable:
    """Gives plain arrays for slices, and remembers whether one had a mask."""

    def __init__(self, source: Any, dtype: np.dtype) -> None:
        self._source, self._has_gaps = source, False
        self.shape, self.ndim, self.dtype = tuple(source.shape), len(source.shape), dtype

    def __getitem__(self, where: tuple[Any, ...]) -> np.ndarray:
        part = self._source[where[: self.ndim] or ...]
        self._has_gaps = self._has_gaps or bool(np.ma.is_masked(part))
        return np.asarray(part)

    def whole(self) -> np.ndarray:
        array = self[(slice(None),) * self.ndim]
        self.require_no_gaps(ProcessMesh([rank()]))
        return array

    def require_no_gaps(self, mesh: ProcessMesh) -> None:
        """A rank sees only the gaps in its own part, so the ranks compare if the source can have any."""
        found = self._has_gaps
        if getattr(self._source, "mask", None) is True and rank() in mesh:
            each = DistAttr(mesh, [list(range(mesh.ndim))])
            transfer = Transfer(TensorSpec((mesh.size(),), each, bool), DistAttr.replicated(mesh, 1))
            found = bool(np.any(run_steps(plan_transfer(transfer, rank()), np.array([found]), None)))
        if found:
            raise DTypeError(
                "this variable has missing values, and a DistTensor has no mask; to read a netCDF variable's "
                "fill values, call its set_auto_mask(False) first"
            )


def stored_variable(source: Any) -> StoredVariable | None:
    """None for anything else. These libraries share no base class, but all describe their chunks."""
    shape = getattr(source, "shape", None)
    if not (hasattr(source, "chunks") or hasattr(source, "chunking")) or not isinstance(shape, tuple):
        return None
    if not all(isinstance(length, int) for length in shape):
        return None
    # What is read can differ from what is stored, as when netCDF unpacks scaled integers.
    nothing = np.asarray(source[(slice(0, 0),) * len(shape) or ...])
    if nothing.dtype == object:
        raise DTypeError(
            "this variable holds strings or rows of varying length, and a DistTensor is a rectangle of "
            "numbers; pad the rows to one length, or store them flat beside their lengths"
        )
    return StoredVariable(source, nothing.dtype) if nothing.ndim == len(shape) else None
