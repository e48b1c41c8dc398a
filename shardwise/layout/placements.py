"""What one mesh dim does to a tensor."""

from dataclasses import dataclass, field
from numbers import Integral

from shardwise.errors import LayoutError

REDUCTIONS = ("sum", "max", "min", "prod")


@dataclass(frozen=True, repr=False)
class Shard:
    """Split `axis` over the mesh dim. Dims that split one axis nest in mesh order, or by `order`."""

    axis: int
    order: int | None = field(default=None)

    def __post_init__(self) -> None:
        if not isinstance(self.axis, Integral):
            raise LayoutError(f"Shard takes the number of a tensor axis, as in Shard(0), not {self.axis!r}")
        if self.order is not None and (not isinstance(self.order, Integral) or self.order < 0):
            raise LayoutError(f"a Shard's order is an integer from 0 (the outermost), not {self.order!r}")

    def __repr__(self) -> str:
        return f"Shard({self.axis})" if self.order is None else f"Shard({self.axis}, order={self.order})"


@dataclass(frozen=True)
class Replicate:
    """Every rank along the mesh dim holds the same values."""


@dataclass(frozen=True, repr=False)
class Partial:
    """Each rank along the mesh dim holds a term; the value is their reduction by `op`."""

    op: str = "sum"

    def __post_init__(self) -> None:
        if self.op not in REDUCTIONS:
            raise LayoutError(f"Partial's op is one of {REDUCTIONS}, not {self.op!r}")

    def __repr__(self) -> str:
        return "Partial()" if self.op == "sum" else f"Partial({self.op!r})"


Placement = Shard | Replicate | Partial


class Placements(tuple[Placement, ...]):
    """A tuple that also equals the list in which users write the same placements."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not (isinstance(other, list | tuple) and self == other)
