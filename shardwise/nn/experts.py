"""A mixture of experts that drops no token."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.dtypes import working_dtype
from shardwise.errors import ArgumentError, ShapeError
from shardwise.layout import ProcessMesh, Shape
from shardwise.nn.layers import _Layer
from shardwise.ops.creation import arange
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.indexing.topk import topk
from shardwise.ops.nn.activations import softmax
from shardwise.ops.nn.experts import through_experts
from shardwise.ops.random import Generator
from shardwise.runtime.operands import as_tensor
from shardwise.runtime.tensor import DistTensor


class MixtureOfExperts(_Layer):
    """Each token goes through the `top_k` experts that the router scores highest: gelu(x @ up) @ down.

    Their outputs are weighted by the router's probabilities, which are scaled to a sum of 1 if `top_k` is
    above 1. Shard(0) on `up` and `down` spreads the experts over ranks.
    """

    router: DistTensor
    up: DistTensor
    down: DistTensor

    def __init__(
        self, width: int, hidden: int, experts: int, mesh: ProcessMesh, top_k: int = 2, **options: Any
    ) -> None:
        if not isinstance(top_k, int | np.integer) or not 1 <= top_k <= experts:
            raise ArgumentError(f"top_k is a whole number from 1 to the {experts} experts, not {top_k!r}")
        self.top_k = top_k
        shapes: Any = {
            "router": (width, experts),
            "up": (experts, width, hidden),
            "down": (experts, hidden, width),
        }
        super().__init__(shapes, mesh, **options)

    def _start(self, name: str, rng: Generator, shape: Shape, where: dict[str, Any]) -> DistTensor:
        bound = max(shape[-2], 1) ** -0.5
        return rng.uniform(-bound, bound, shape, dtype=np.float32, **where)

    def _route(self, x: DistTensor) -> tuple[DistTensor, DistTensor, DistTensor]:
        """All experts' probabilities, the highest of them, and whose those are."""
        if x.shape[-1:] != self.router.shape[:1]:
            raise ShapeError(
                f"the experts take tokens of width {len(self.router)}, but the shape is {x.shape}"
            )
        wide = working_dtype(np.result_type(x.dtype, self.router.dtype))
        probabilities = softmax(astype(x, wide) @ astype(self.router, wide), axis=-1)
        return probabilities, *topk(probabilities, self.top_k)

    def forward(self, x: Any) -> DistTensor:
        x = as_tensor(x, self.router)
        _, gates, choices = self._route(x)
        if self.top_k > 1:
            gates = gates / gates.sum(axis=-1, keepdims=True)
        return through_experts(x, choices, gates, self.up, self.down)[0]

    def balancing_loss(self, x: Any) -> DistTensor:
        """The sum of experts * (an expert's share of choices) * (its mean probability): 1 if even."""
        probabilities, _, choices = self._route(as_tensor(x, self.router))
        count, tokens = probabilities.shape[-1], tuple(range(choices.ndim - 1))
        is_chosen = choices[..., None] == arange(count, choices.mesh, device=choices.device)
        shares = astype(is_chosen.sum(axis=(*tokens, -2)), probabilities.dtype) / max(choices.size, 1)
        return (shares * probabilities.mean(axis=tokens)).sum() * count
