"""What an op's kernel costs on one rank. `explain` and `auto_shard` read this, and running never does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shardwise.layout import Shape, TensorSpec
from shardwise.rules import Signature

Specs = Sequence[TensorSpec | None]


@dataclass(frozen=True)
class Cost:
    """By default, that of an elementwise op. Shapes are those of the blocks that are present."""

    view: Literal["dense", "strided"] | None = None
    """Whether the results are views of the first input: dense where that is, or perhaps with gaps."""
    gathers: bool = False
    """Whether axes that the rule keeps whole are gathered. Some ops, such as softmax, have a split form."""

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape], signature: Signature) -> int:
        return max(map(math.prod, (*inputs, *outputs)))

    def touched(self, inputs: Specs, outputs: Specs) -> Specs:
        """The tensors whose whole blocks are read or written."""
        return (*inputs, *outputs)

    def scratch_elements(self, inputs: Sequence[Shape], specs: Specs, attrs: dict[str, Any]) -> int:
        """What the kernel holds only while it runs, in the dtype that it computes in."""
        return 0


class Free(Cost):
    """Computes nothing."""

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape], signature: Signature) -> int:
        return 0

    def touched(self, inputs: Specs, outputs: Specs) -> Specs:
        return ()


class Product(Cost):
    """Multiplies its first two inputs."""

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape], signature: Signature) -> int:
        lengths: dict[object, int] = {}
        for factors, shape in zip(signature.inputs[:2], inputs, strict=False):
            lengths.update(zip(factors or (), shape, strict=True))
        return 2 * math.prod(lengths.values())


class LookUp(Cost):
    """Reads only as much of its inputs as it writes."""

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape], signature: Signature) -> int:
        return math.prod(outputs[0])

    def touched(self, inputs: Specs, outputs: Specs) -> Specs:
        return outputs[0], outputs[0]


ELEMENTWISE, PRODUCT, LOOK_UP = Cost(), Product(), LookUp()
DENSE_VIEW, STRIDED_VIEW = Free("dense"), Free("strided")
