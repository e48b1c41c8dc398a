"""DistTensor: a spec and this rank's storage. `ops/methods.py` attaches the methods that compute."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.backend.dtypes import is_float
from shardwise.comm.attempts import Origin
from shardwise.comm.world import rank
from shardwise.errors import DTypeError, GatherWarning, ShapeError, UsageError
from shardwise.layout import DistAttr, Placement, ProcessMesh, Shape, TensorSpec, box_slices
from shardwise.runtime.cautions import library_call, warn_once
from shardwise.runtime.local_reads import note_local_read
from shardwise.runtime.mode import before_change, mode
from shardwise.runtime.storage import Edited, block_of
from shardwise.runtime.tape import Slot
from shardwise.runtime.views import View, note_lost_write

GATHER_WARNING_BYTES = 1024**2


class DistTensor:
    """An array spread over a mesh. Make one with `shard_tensor`, `from_local`, `zeros` and the like."""

    __slots__ = ("__weakref__", "_block", "_origin", "_parked", "_slot", "_spec", "_view")

    def __init__(self, block: Any, spec: TensorSpec, origin: Origin | None = None) -> None:
        # `dispatch.bind` repeats this.
        self._block = block
        self._spec = spec
        self._origin = origin
        self._slot: Slot | None = None
        # The slot of a frozen leaf.
        self._parked: Slot | None = None
        self._view: View | None = None

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    @property
    def size(self) -> int:
        return self._spec.size

    @property
    def dtype(self) -> np.dtype:
        return self._spec.dtype

    @property
    def itemsize(self) -> int:
        return self._spec.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    @property
    def device(self) -> str:
        return self._spec.device

    @property
    def mesh(self) -> ProcessMesh:
        return self._spec.attr.mesh

    @property
    def dist_attr(self) -> DistAttr:
        return self._spec.attr

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self._spec.attr.placements

    @property
    def local(self) -> Array | None:
        """This rank's block, read-only; None on a rank outside the mesh."""
        block = block_of(self)
        if block is None:
            return None
        if self._slot is not None:
            note_local_read(self._slot, block.shape)
        view = block.view()
        if isinstance(view, np.ndarray):
            view.flags.writeable = False
        return view

    @property
    def local_slices(self) -> tuple[slice, ...] | None:
        """Where this rank's block lies in the whole; None on a rank outside the mesh."""
        return box_slices(self._spec.box(rank())) if rank() in self.mesh else None

    @contextmanager
    def edit_local(self) -> Iterator[Array | None]:
        """Write to this rank's block. Replicas must all make the same change."""
        if self._slot is not None and self._slot.entry is not None:
            raise UsageError("backward could not see this edit; edit x.detach(), or use x[...] = value")
        blocks = [block_of(self)]
        self._note_write("edit_local")
        is_own = blocks[0] is self._block
        if blocks[0] is not None and not (is_own and buffers.is_exclusive(blocks, 0, other_owners=1)):
            blocks[0] = buffers.copy(blocks[0])
        edited = self._block = Edited(blocks[0])
        view = None if blocks[0] is None else blocks[0].view()
        try:
            yield view
        finally:
            if self._block is edited:
                self._block = blocks[0]
            if isinstance(view, np.ndarray):
                view.flags.writeable = False

    @property
    def requires_grad(self) -> bool:
        return self._slot is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.requires_grad:
            return
        if self._slot is not None and self._slot.entry is not None:
            raise UsageError("this tensor was computed from others that need gradients; use x.detach()")
        if wanted and not is_float(self.dtype):
            raise DTypeError(f"only real floating-point tensors have gradients, not {self.dtype}")
        before_change(self)
        slot = self._leaf_slot() or Slot(self._spec)
        before_change(slot)
        slot.is_frozen, slot.spec = not wanted, self._spec
        self._slot, self._parked = (slot, None) if wanted else (None, slot)

    def _leaf_slot(self) -> Slot | None:
        """Also of a leaf that is frozen."""
        slot = self._slot or self._parked
        return None if slot is None or slot.entry is not None else slot

    def _note_write(self, cause: str) -> None:
        if self._view is not None:
            note_lost_write(self, cause)
        if self._slot is not None or self._parked is not None:
            self._count_write()

    def _count_write(self) -> None:
        if (slot := self._leaf_slot()) is not None:
            before_change(slot)
            slot.writes += 1

    def detach(self) -> DistTensor:
        """The same value, cut off from `backward`."""
        return DistTensor(mode.interpreter.share(self), self._spec, self._origin)

    def copy(self, order: str = "C") -> DistTensor:
        """An independent tensor. Memory is copied when one of the two is first written to."""
        return self.reshard(self._spec.attr)

    def _become(self, other: DistTensor) -> None:
        """Take another tensor's value and layout, and its history if one was recorded."""
        before_change(self)
        self._block = mode.interpreter.share(other)
        self._origin = other._origin
        if other._spec.attr is not self._spec.attr or self._spec.gathered is None:
            self._spec = other._spec.with_attr(other._spec.attr) if other._spec.gathered else other._spec
        if other._slot is not None:
            self._slot = other._slot

    def tolist(self) -> Any:
        return self.numpy().tolist()

    if TYPE_CHECKING:
        grad: Any

        def __getattr__(self, name: str) -> Any: ...
        def _attached(self, *operands: Any) -> Any: ...

        __getitem__ = __setitem__ = __iter__ = __neg__ = __abs__ = __invert__ = __eq__ = __ne__ = _attached
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _attached
        __floordiv__ = __mod__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = __and__ = __or__ = _attached
        __lt__ = __le__ = __gt__ = __ge__ = __xor__ = _attached

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        attr = self._spec.attr
        if self._spec.nbytes >= GATHER_WARNING_BYTES and attr.mesh.count(attr.sharded_dims) > 1:
            line, name = library_call()
            warn_once(
                f"{name or 'np.asarray, or a write to a plain array,'} gathers all {self.nbytes:,} bytes "
                "on every rank; write x.numpy() if that is meant, or use functions that take tensors",
                GatherWarning,
                line,
            )
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ShapeError(
                f"the truth of a tensor of shape {self.shape} is ambiguous; use .any() or .all()"
            )
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise DTypeError(f"only a 0-D integer tensor is an index, not {self._spec}")
        return self.item()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a 0-D tensor has no length")
        return self.shape[0]

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __copy__(self) -> DistTensor:
        twin = self.detach()
        if (slot := self._leaf_slot()) is not None:
            own = twin._slot = Slot(self._spec)
            own.grad_dtype, own.reduce_dtype = slot.grad_dtype, slot.reduce_dtype
            twin.requires_grad = self.requires_grad
        return twin

    def __deepcopy__(self, memo: Any) -> DistTensor:
        return self.__copy__()

    def __reduce__(self) -> Any:
        raise DTypeError("pickling a DistTensor would keep one rank's block only; use sw.save or x.numpy()")

    def __repr__(self) -> str:
        device = "" if self.device == "cpu" else f", device={self.device!r}"
        grad = ", requires_grad=True" if self.requires_grad else ""
        return (
            f"DistTensor(shape={self.shape}, dtype={self.dtype.name}, placements={list(self.placements)}, "
            f"mesh={self.mesh}{device}{grad})"
        )
