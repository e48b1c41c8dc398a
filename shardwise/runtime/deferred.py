"""A term on its way to the next operator of an expression. A sum there computes it and adds it in one pass.

Anything else that reads it computes it first. It moves no data, so a rank may do that at any time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardwise.backend.devices import Array
from shardwise.kernels.registry import accumulating
from shardwise.layout import TensorSpec
from shardwise.runtime.dispatch import Function
from shardwise.runtime.expressions import LARGE_BYTES, Instruction
from shardwise.runtime.mode import mode, switched
from shardwise.runtime.tensor import STORED_BLOCK, DistTensor


class Form:
    """A kind of term for one spec: `compute(x, factor, **attrs)`, which has the spec of x.

    `adder(y, x, factor, **attrs)` adds it to y, and `accumulate` does so in place on their blocks.
    """

    def __init__(self, compute: Callable[..., DistTensor], adder: Function, **attrs: Any) -> None:
        self.compute, self.adder, self.attrs = compute, adder, attrs
        self.accumulate = accumulating(adder.kernel, **attrs)


class Deferred(DistTensor):
    __slots__ = ()
    term: tuple[Form, Array, float] = STORED_BLOCK
    """The form, the block of x and the factor, which stand in the place of a block."""

    def __init__(self, term: tuple[Form, Array, float], spec: TensorSpec, reader: Instruction | None) -> None:
        self.term = term  # type: ignore[misc]
        self._spec, self._reader = spec, reader
        self._slot, self._is_selection = None, False

    def operands(self, spent: bool) -> tuple[Form, DistTensor, float]:
        """The form, x and the factor. A `spent` term lets go of x, whose memory may then be reused."""
        form, block, factor = self.term
        if spent:
            self._block = None
        return form, DistTensor(block, self._spec), factor

    def compute(self) -> Any:
        """Become a plain tensor, and return its block."""
        form, x, factor = self.operands(spent=True)
        with switched(tracer=None):
            self._block = block = form.compute(x, factor, **form.attrs)._block
        return block

    @property
    def _block(self) -> Any:
        return self.compute()

    @_block.setter
    def _block(self, block: Any) -> None:
        self.__class__ = DistTensor  # type: ignore[assignment]
        self._block = block


def is_deferrable(spec: TensorSpec) -> bool:
    return (
        spec.nbytes >= LARGE_BYTES
        and spec.dtype.char in "fd"
        and not spec.attr.partial
        and spec.gathered is None
        and spec.device == "cpu"
    )


def is_unrecorded(x: DistTensor) -> bool:
    return (x._slot is None or not mode.records_grad) and mode.tracer is None
