"""Tensors are values, so a write to what NumPy calls a view is lost to the original. Here it is noticed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import ref

from shardwise.comm.log import user_frame, user_source
from shardwise.errors import LostWriteWarning
from shardwise.runtime.cautions import Line, warn_once
from shardwise.runtime.mode import mode
from shardwise.runtime.storage import Pending, Storage

if TYPE_CHECKING:
    from shardwise.runtime.tensor import DistTensor


class View:
    """What a tensor would share its memory with in NumPy."""

    __slots__ = ("index", "is_selection", "is_transposed", "parent", "root")
    parent: ref[DistTensor]
    root: ref[DistTensor]
    """The first in a chain of views."""
    index: Any
    """Of the parent, if the tensor came from indexing."""
    is_selection: bool
    """Whether it is a part, as after indexing. Assigning into one is refused."""
    is_transposed: bool
    """If so, NumPy's reshape would copy."""


def mark_view(
    result: DistTensor, parent: DistTensor, is_selection: bool = False, index: Any = None
) -> DistTensor:
    view = result._view = View()
    view.parent = view.root = ref(parent)
    view.index, view.is_selection, view.is_transposed = index, is_selection, False
    if (earlier := parent._view) is not None:
        view.is_transposed = earlier.is_transposed
        if earlier.root() is not None:
            view.root = earlier.root
    return result


class Missed(Storage):
    """Around the block of a tensor whose view was written to. The next op that reads it warns."""

    __slots__ = ("block", "writes")

    def __init__(self, block: Any, writes: dict[View, tuple[str, Line]]) -> None:
        self.block, self.writes = block, writes

    def resolve(self, tensor: DistTensor) -> Any:
        if tensor._block is self:
            tensor._block = self.block
            for cause, line in self.writes.values():
                _warn(cause, line, f", which is used at {user_source()}")
        return self.block


def note_lost_write(target: DistTensor, cause: str) -> None:
    """Nothing is lost unless the original is used again."""
    view = target._view
    # One element is a number of its own in NumPy.
    if view is None or not target._spec.shape or not mode.interpreter.has_values:
        return
    for original in (view.parent(), view.root()):
        if original is None:
            continue
        block, line = original._block, Line.of(user_frame())
        if type(block) is Missed:
            block.writes.setdefault(view, (cause, line))
        elif type(block) is Pending or not isinstance(block, Storage):
            original._block = Missed(block, {view: (cause, line)})
        else:
            _warn(cause, line, "")


def still_missed(x: DistTensor, index: Any, value: Any) -> dict[View, tuple[str, Line]]:
    """For `x[index] = value`: take the missed writes off `x`, and give those that this does not make good."""
    missed, given = x._block, getattr(value, "_view", None)
    x._block = missed.block
    return {
        view: write
        for view, write in missed.writes.items()
        if view is not given and not (index is not None and view.index == index and view.parent() is x)
    }


def _warn(cause: str, line: Line, use: str) -> None:
    warn_once(
        f"{cause} changed a slice, row, transpose or reshape, but unlike in NumPy not the original{use}; "
        "write to the original, as in x[1:-1] += 1, or to a .copy() if it is meant to stay",
        LostWriteWarning,
        line,
    )
