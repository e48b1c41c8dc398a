"""A term on its way to the next operator of an expression. A sum there computes it and adds it in one pass.

Anything else that reads it computes it first. It moves no data, so a rank may do that at any time.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from shardwise.layout import TensorSpec
from shardwise.runtime.dispatch import Function
from shardwise.runtime.expressions import LARGE_BYTES
from shardwise.runtime.mode import mode, switched
from shardwise.runtime.tensor import STORED_BLOCK, DistTensor


class Deferred(DistTensor):
    """Stores the arguments of `defer` until it is read."""

    __slots__ = ()

    def compute(self) -> Any:
        """Become a plain tensor, and return its block."""
        compute, _, x, factor, attrs = STORED_BLOCK.__get__(self)
        with switched(tracer=None):
            self._block = block = compute(x, factor, **attrs)._block
        return block

    @property
    def _block(self) -> Any:
        return self.compute()

    @_block.setter
    def _block(self, block: Any) -> None:
        self.__class__ = DistTensor  # type: ignore[assignment]
        self._block = block


def defer(
    compute: Callable[..., DistTensor], adder: Function, x: DistTensor, factor: Any, attrs: dict[str, Any]
) -> DistTensor:
    """`compute(x, factor, **attrs)`, which has the spec of x. `adder(y, x, factor, **attrs)` adds it to y."""
    term = DistTensor((compute, adder, x.detach(), factor, attrs), x._spec)
    term.__class__ = Deferred
    return term


@lru_cache(maxsize=256)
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
