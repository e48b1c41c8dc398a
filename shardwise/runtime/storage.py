"""What a tensor holds: a dense block (None outside its mesh), or a Storage that stands for one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.errors import UsageError

if TYPE_CHECKING:
    from shardwise.runtime.tensor import DistTensor


class Storage:
    __slots__ = ()

    def resolve(self, tensor: DistTensor) -> Any:
        """What an op reads, and another tensor may share: a dense block or a Pending."""
        raise NotImplementedError


class Missing(str):
    """Stands in the place of a block that will never be computed, and says why."""


NOT_YET = Missing("this tensor's value was lost when its compiled function failed")
NO_DATA = Missing(
    "this tensor has a shape but no data, because it was made under sw.shapes_only() or by a function that "
    "is only being planned; it can be passed to sw.explain, sw.complete and sw.auto_shard"
)


class Pending(Storage):
    """A block that a recorder knows by its `place` in a `segment`, and has perhaps not computed yet."""

    __slots__ = ("__weakref__", "block", "place", "segment")
    block: Any
    place: int
    segment: Any

    @classmethod
    def of(cls, block: Any) -> Pending:
        pending = cls()
        pending.block, pending.segment = block, None
        return pending

    def resolve(self, tensor: DistTensor) -> Pending:
        return self

    def computed(self) -> Any:
        if self.block is NOT_YET and self.segment.recorder is not None:
            self.segment.recorder.cut()
        if type(self.block) is Missing:
            raise UsageError(self.block)
        return self.block


class Edited(Storage):
    """Inside `edit_local`. An op reads a copy, so that its result does not see the rest of the edit."""

    __slots__ = ("block",)

    def __init__(self, block: Array | None) -> None:
        self.block = block

    def resolve(self, tensor: DistTensor) -> Any:
        return None if self.block is None else buffers.copy(self.block)


def block_of(tensor: DistTensor) -> Any:
    """This rank's dense block, computed now if it was put off. It must not be written to."""
    block = tensor._block
    if not isinstance(block, Storage):
        return block
    block = block.resolve(tensor)
    if type(block) is not Pending:
        return block
    dense = block.computed()
    if tensor._block is block and (block.segment is None or block.segment.recorder is None):
        tensor._block = dense
    return dense
