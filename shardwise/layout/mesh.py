"""A grid of ranks with named dims."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from shardwise.errors import LayoutError

_OWN = ("this rank",)


class ProcessMesh:
    """Ranks arranged in a grid. Plain hashable data: making one does not start MPI."""

    __slots__ = ("_hash", "_positions", "dim_names", "is_own", "ranks", "shape")

    shape: tuple[int, ...]
    ranks: tuple[int, ...]
    dim_names: tuple[str, ...]
    is_own: bool
    """Whether it is a rank's `own_mesh`."""
    _positions: dict[int, int]
    _hash: int

    def __init__(self, ranks: Any, dim_names: Sequence[str] | None = None) -> None:
        grid = _rank_grid(ranks)
        names = _dim_names(dim_names, grid.ndim)
        flat = tuple(grid.ravel().tolist())
        fields = {
            "shape": grid.shape,
            "ranks": flat,
            "dim_names": names,
            "is_own": names == _OWN and len(flat) == 1,
            "_positions": {rank: position for position, rank in enumerate(flat)},
            "_hash": hash((grid.shape, flat, names)),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def grid(self) -> np.ndarray:
        """The ranks as an array of the mesh's shape."""
        return np.array(self.ranks).reshape(self.shape)

    def dim(self, dim: int | str) -> int:
        """The index of a mesh dim that is given by name or by index."""
        if isinstance(dim, str):
            if dim in self.dim_names:
                return self.dim_names.index(dim)
        elif isinstance(dim, int | np.integer) and 0 <= dim < self.ndim:
            return int(dim)
        raise LayoutError(f"the mesh has no dim {dim!r}; its {self.ndim} dims are {self.dim_names}")

    def size(self, dim: int | str | None = None) -> int:
        """The number of ranks along one dim, or in the whole mesh."""
        return len(self.ranks) if dim is None else self.shape[self.dim(dim)]

    def count(self, dims: Iterable[int]) -> int:
        """The number of ranks in a group that spans `dims`."""
        return math.prod([self.shape[dim] for dim in dims])

    def position(self, rank: int) -> int:
        """The row-major position of a rank."""
        if rank not in self._positions:
            raise LayoutError(f"rank {rank} is not in {self}")
        return self._positions[rank]

    def coordinate(self, rank: int) -> tuple[int, ...]:
        rest = self.position(rank)
        coordinate = []
        for length in reversed(self.shape):
            rest, index = divmod(rest, length)
            coordinate.append(index)
        return tuple(reversed(coordinate))

    def index(self, rank: int, dims: Iterable[int]) -> int:
        """The row-major index of a rank over `dims`, taken in the order given."""
        coordinate = self.coordinate(rank)
        index = 0
        for dim in dims:
            index = index * self.shape[dim] + coordinate[dim]
        return index

    def group(self, rank: int, dims: Iterable[int]) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `dims`, in mesh order."""
        spanned = set(dims)
        where = tuple(slice(None) if dim in spanned else at for dim, at in enumerate(self.coordinate(rank)))
        return tuple(np.ravel(self.grid[where]).tolist())

    def submesh(self, **coordinates: int) -> ProcessMesh:
        """The mesh that is left when the named dims are fixed: `mesh.submesh(dp=0)`."""
        where: list[int | slice] = [slice(None)] * self.ndim
        for name, index in coordinates.items():
            length = self.size(name)
            if not isinstance(index, int | np.integer) or not -length <= index < length:
                raise LayoutError(f"{name}={index!r} is outside mesh dim {name!r}, which has {length} ranks")
            where[self.dim(name)] = index
        names = [name for name in self.dim_names if name not in coordinates]
        return ProcessMesh(self.grid[tuple(where)], names)

    def __contains__(self, rank: object) -> bool:
        return rank in self._positions

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ProcessMesh):
            return NotImplemented
        return self is other or (
            self.shape == other.shape and self.dim_names == other.dim_names and self.ranks == other.ranks
        )

    def __hash__(self) -> int:
        return self._hash

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a ProcessMesh cannot be changed; make a new one")

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessMesh, (self.grid.tolist(), self.dim_names)

    def __repr__(self) -> str:
        if len(self.ranks) > 32:
            ranks = f"<ranks {self.ranks[0]}, ..., {self.ranks[-1]} in shape {self.shape}>"
        else:
            ranks = str(self.grid.tolist())
        return f"ProcessMesh({ranks}, dim_names={self.dim_names})"


@cache
def own_mesh(rank: int) -> ProcessMesh:
    """For tensors that the other ranks do not know of. On any other mesh, all ranks follow their shapes."""
    return ProcessMesh([rank], _OWN)


def _rank_grid(ranks: Any) -> np.ndarray:
    try:
        grid = np.asarray(ranks)
    except ValueError:
        raise LayoutError("the rows of a mesh must all have the same length") from None
    if grid.size == 0:
        raise LayoutError("a mesh needs at least one rank")
    if grid.dtype.kind not in "iu" or grid.min() < 0:
        raise LayoutError(f"a mesh is a nested list of rank numbers (integers from 0), not {ranks!r}")
    values, counts = np.unique(grid, return_counts=True)
    if counts.max() > 1:
        raise LayoutError(f"rank {values[counts.argmax()]} appears twice in the mesh; list each rank once")
    return grid


def _dim_names(names: Sequence[str] | None, ndim: int) -> tuple[str, ...]:
    if names is None:
        return tuple(f"d{dim}" for dim in range(ndim))
    given = (names,) if isinstance(names, str) else tuple(names)
    if len(given) != ndim or len(set(given)) != ndim or not all(isinstance(name, str) for name in given):
        raise LayoutError(f"a mesh with {ndim} dims needs {ndim} different dim names, but got {given}")
    return given
