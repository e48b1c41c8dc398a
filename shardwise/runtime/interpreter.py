"""An interpreter takes the Calls that the dispatcher finds. This one runs them at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from shardwise.backend import buffers
from shardwise.comm.timeline import recordings
from shardwise.comm.world import rank
from shardwise.errors import raise_as_own
from shardwise.layout import TensorSpec
from shardwise.runtime.call import Call
from shardwise.runtime.storage import Storage, block_of

if TYPE_CHECKING:
    from shardwise.runtime.tensor import DistTensor


class Interpreter:
    has_values = True
    """False while a function is only planned."""

    def run(self, call: Call, operands: Sequence[Any], blocks: list[Any], donate: Sequence[int]) -> Any:
        """The output's storage, or a list of them for an op with several.

        `blocks` holds each tensor's storage and each number, and is left with the operands as the kernel
        saw them. The caller will discard the tensors at the positions `donate`.
        """
        index = 0
        for block in blocks:
            if type(block) is not ndarray and isinstance(block, Storage):
                blocks[index] = block_of(operands[index])
            index += 1  # noqa: SIM113  (enumerate would add a tenth to a small op)
        try:
            if donate and call.donatable:
                del block
                held = [i for i in donate if blocks[i] is not None and blocks[i] is operands[i]._block]
                return call.run(blocks, [i for i in held if buffers.is_exclusive(blocks, i, 1)])
            if call.direct is None or recordings:
                return call.run(blocks)
            return call.direct(*blocks)
        except (OverflowError, ValueError) as error:
            raise_as_own(error, call.op.name)

    def share(self, tensor: DistTensor) -> Any:
        """Storage with the tensor's present value, for another tensor to hold."""
        block = tensor._block
        return block.resolve(tensor) if isinstance(block, Storage) else block

    def constant(self, spec: TensorSpec, make: Callable[[bool], Any]) -> Any:
        """The storage of a tensor made from the caller's array. `make(must_copy)` gives the rank's block."""
        return make(False) if rank() in spec.mesh else None

    def returned(self, module: Any, result: Any) -> None:
        """A module's `forward` gave this result. Planners may choose its layout."""

    def cut(self) -> None:
        """Run whatever was put off."""


EAGER = Interpreter()
