"""DistAttr, the one stored form of a layout. Placements are a view of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from types import MappingProxyType
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from shardwise.errors import LayoutError
from shardwise.layout.mesh import ProcessMesh
from shardwise.layout.placements import Partial, Placement, Placements, Replicate, Shard
from shardwise.layout.splits import Box, part

DimsMapping = tuple[tuple[int, ...], ...]


class DistAttr:
    """Which mesh dims split each axis (the first varies slowest), and which still owe a reduction.

    Equal layouts are one object, so comparing and hashing them is as cheap as it can be.
    """

    __slots__ = ("__weakref__", "dims_mapping", "mesh", "partial", "reduction", "sharded_dims")
    _interned: ClassVar[WeakValueDictionary[Any, DistAttr]] = WeakValueDictionary()

    mesh: ProcessMesh
    dims_mapping: DimsMapping
    partial: Mapping[int, str]
    reduction: str | None
    sharded_dims: tuple[int, ...]

    def __new__(
        cls, mesh: ProcessMesh, dims_mapping: Iterable[Any], partial: Iterable[Any] | Mapping[Any, str] = ()
    ) -> DistAttr:
        if not isinstance(mesh, ProcessMesh):
            raise LayoutError(f"expected a ProcessMesh, as sw.init_mesh() returns, but got {mesh!r}")
        if not isinstance(dims_mapping, Iterable):
            raise LayoutError(f"dims_mapping is a list with one entry for each axis, not {dims_mapping!r}")
        mapping = tuple(_axis_dims(mesh, entry) for entry in dims_mapping)
        ops = partial.items() if isinstance(partial, Mapping) else ((dim, "sum") for dim in partial)
        owed = {mesh.dim(dim): Partial(op).op for dim, op in ops}
        _check_dims(mesh, mapping, owed)
        return cls.of(mesh, mapping, tuple(sorted(owed)), next(iter(owed.values()), None))

    @classmethod
    def of(
        cls,
        mesh: ProcessMesh,
        mapping: DimsMapping,
        partial: tuple[int, ...] = (),
        reduction: str | None = None,
    ) -> DistAttr:
        """The layout for parts that are already in normal form."""
        key = (mesh, mapping, partial, reduction if partial else None)
        attr = cls._interned.get(key)
        if attr is None:
            attr = cls._interned[key] = object.__new__(cls)
            put = object.__setattr__
            put(attr, "mesh", mesh)
            put(attr, "dims_mapping", mapping)
            put(attr, "partial", MappingProxyType(dict.fromkeys(partial, reduction)))
            put(attr, "reduction", key[3])
            put(attr, "sharded_dims", tuple([dim for dims in mapping for dim in dims]))
        return attr

    @classmethod
    def replicated(cls, mesh: ProcessMesh, ndim: int) -> DistAttr:
        return cls.of(mesh, ((),) * ndim)

    @property
    def ndim(self) -> int:
        return len(self.dims_mapping)

    @property
    def placements(self) -> Placements:
        found: list[Placement] = [Replicate()] * self.mesh.ndim
        for axis, dims in enumerate(self.dims_mapping):
            in_mesh_order = list(dims) == sorted(dims)
            for order, dim in enumerate(dims):
                found[dim] = Shard(axis, order=None if in_mesh_order else order)
        for dim, op in self.partial.items():
            found[dim] = Partial(op)
        return Placements(found)

    @property
    def has_replicas(self) -> bool:
        """Whether several ranks hold the same block."""
        return self.mesh.count([*self.sharded_dims, *self.partial]) < self.mesh.size()

    def part_count(self, axis: int) -> int:
        return self.mesh.count(self.dims_mapping[axis])

    def box(self, shape: Sequence[int], rank: int) -> Box:
        """The block of a tensor of this shape that `rank` holds."""
        mesh = self.mesh
        return tuple(
            part(length, mesh.count(dims), mesh.index(rank, dims)) if dims else range(length)
            for length, dims in zip(shape, self.dims_mapping, strict=True)
        )

    def with_partial(self, dims: Iterable[int], reduction: str | None = "sum") -> DistAttr:
        """The same shards, partial on exactly `dims`."""
        return DistAttr.of(self.mesh, self.dims_mapping, tuple(sorted(dims)), reduction)

    def with_mapping(self, mapping: Iterable[tuple[int, ...]]) -> DistAttr:
        """Other shards, with the same reduction still owed."""
        return DistAttr.of(self.mesh, tuple(mapping), tuple(self.partial), self.reduction)

    def reduced(self) -> DistAttr:
        return self.with_partial(()) if self.partial else self

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a DistAttr cannot be changed; make a new one")

    def __reduce__(self) -> tuple[Any, ...]:
        return DistAttr, (self.mesh, self.dims_mapping, dict(self.partial))

    def __str__(self) -> str:
        pairs = zip(self.mesh.dim_names, self.placements, strict=True)
        return "[" + ", ".join(f"{name}: {placement}" for name, placement in pairs) + "]"

    def __repr__(self) -> str:
        partial = f", partial={dict(self.partial)}" if self.partial else ""
        return f"DistAttr({self.mesh}, {[list(dims) for dims in self.dims_mapping]}{partial})"


PlacementsLike = Sequence[Placement] | Mapping[Any, Placement] | Placement | DistAttr | None


def as_attr(placements: PlacementsLike, mesh: ProcessMesh, ndim: int) -> DistAttr:
    """The layout that a user's `placements` give a tensor with `ndim` axes."""
    if not isinstance(mesh, ProcessMesh):
        raise LayoutError(f"expected a ProcessMesh, as sw.init_mesh() returns, but got {mesh!r}")
    if isinstance(placements, DistAttr):
        if placements.mesh != mesh:
            raise LayoutError(f"the DistAttr belongs to {placements.mesh}, but the mesh given is {mesh}")
        if placements.ndim != ndim:
            raise LayoutError(f"the DistAttr maps {placements.ndim} axes, but the tensor has {ndim}")
        return placements
    listed = tuple(_one_per_dim(placements, mesh))
    for placement in listed:
        if not isinstance(placement, Placement):
            raise LayoutError(f"{placement!r} is not a placement; use Shard(axis), Replicate() or Partial()")
    return _from_placements(listed, mesh, ndim)


@lru_cache(maxsize=1024)
def _from_placements(placements: tuple[Placement, ...], mesh: ProcessMesh, ndim: int) -> DistAttr:
    shards: list[list[tuple[int, int | None]]] = [[] for _ in range(ndim)]
    partial = {}
    for dim, placement in enumerate(placements):
        if isinstance(placement, Shard):
            if not -ndim <= placement.axis < ndim:
                raise LayoutError(
                    f"{placement} on mesh dim {mesh.dim_names[dim]!r} names an axis that a "
                    f"{ndim}-D tensor does not have; shard another axis or use Replicate()"
                )
            shards[placement.axis].append((dim, placement.order))
        elif isinstance(placement, Partial):
            partial[dim] = placement.op
    return DistAttr(mesh, map(_nest, shards), partial)


def _one_per_dim(placements: Any, mesh: ProcessMesh) -> Sequence[Any]:
    if type(placements) is list and len(placements) == len(mesh.shape):
        return placements
    if placements is None or isinstance(placements, Mapping):
        named = {mesh.dim(name): placement for name, placement in (placements or {}).items()}
        if len(named) != len(placements or ()):
            raise LayoutError(f"{placements} gives a mesh dim twice, by name and by number")
        return [named.get(dim, Replicate()) for dim in range(mesh.ndim)]
    listed = placements if isinstance(placements, list | tuple) else [placements]
    if len(listed) != mesh.ndim:
        raise LayoutError(
            f"got {len(listed)} placements for a mesh with {mesh.ndim} dims {mesh.dim_names}; "
            "give one per mesh dim, or a dict from dim names to placements"
        )
    return listed


def _nest(shards: list[tuple[int, int | None]]) -> list[int]:
    """Put dims with an order at that position, and the rest around them in mesh order."""
    ordered = sorted((order, dim) for dim, order in shards if order is not None)
    if len({order for order, _ in ordered}) != len(ordered):
        raise LayoutError("two mesh dims shard one axis with the same order; give each its own")
    dims = [dim for dim, order in shards if order is None]
    for order, dim in ordered:
        dims.insert(order, dim)
    return dims


def _axis_dims(mesh: ProcessMesh, entry: Any) -> tuple[int, ...]:
    if isinstance(entry, list | tuple):
        return tuple([mesh.dim(dim) for dim in entry])
    return () if isinstance(entry, Integral) and entry == -1 else (mesh.dim(entry),)


def _check_dims(mesh: ProcessMesh, mapping: DimsMapping, partial: Mapping[int, str]) -> None:
    used = [dim for dims in mapping for dim in dims] + list(partial)
    for dim in used:
        if used.count(dim) > 1:
            raise LayoutError(
                f"mesh dim {mesh.dim_names[dim]!r} is used twice; it can shard one axis or be partial"
            )
    if len(set(partial.values())) > 1:
        raise LayoutError(
            f"a tensor cannot be partial under {sorted(set(partial.values()))} at once, because its value "
            "would depend on their order; use one op on all partial mesh dims"
        )
