"""What attention's kernels compute and hold, for planning."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardwise.kernels.reference.attention import BAND_QUERIES
from shardwise.layout import Shape
from shardwise.rules import Signature
from shardwise.runtime.cost import Cost, Specs

# The CPU's fused kernel has scores for this many queries of one head at a time.
_TILE_QUERIES = 48


@dataclass(frozen=True, kw_only=True)
class Scoring(Cost):
    """A kernel of queries and keys that takes so many matrix products, and holds so many bands of scores."""

    products: int
    bands: int
    is_banded: bool = True

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape], signature: Signature) -> int:
        queries, keys = inputs[:2]
        return 2 * self.products * math.prod(queries) * keys[-2]

    def scratch_elements(self, inputs: Sequence[Shape], specs: Specs, attrs: dict[str, Any]) -> int:
        (batch, heads, length, size), keys, first = inputs[0], inputs[1], specs[0]
        assert first is not None
        # A balanced ring sees a piece's keys in two halves.
        seen = keys[-2] // 2 if attrs.get("is_mirrored") else keys[-2]
        band = batch * heads * (min(length, BAND_QUERIES) if self.is_banded else length) * seen
        if not self.is_banded:
            return self.bands * band
        plain = self.bands * band + 2 * math.prod(keys) * (length > BAND_QUERIES)
        if first.device != "cpu" or first.dtype.itemsize > 4:
            return plain
        # Copies of one head's keys and values, and in backward their gradients.
        fused = (self.bands - 1) * keys[-2] * (3 * size + _TILE_QUERIES)
        if first.dtype.itemsize < 4:
            fused += 2 * (math.prod(inputs[0]) + math.prod(keys))
        has_dropout = any(spec and spec.dtype.kind == "u" for spec in specs)
        return min(plain, fused + has_dropout * band // 4)
