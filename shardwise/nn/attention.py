"""Multi-head self-attention, with grouped key-value heads, rotary positions and a cache for generation."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.errors import ArgumentError
from shardwise.layout import DistAttr, ProcessMesh
from shardwise.layout.splits import parts
from shardwise.nn.layers import Dropout, Linear
from shardwise.nn.module import Module
from shardwise.ops.creation import zeros
from shardwise.ops.nn.attention import attention
from shardwise.ops.nn.positions import rotate, store_at
from shardwise.runtime.access import assign
from shardwise.runtime.operands import as_tensor, replicated
from shardwise.runtime.tensor import DistTensor

Angles = tuple[DistTensor, DistTensor]


def rotary_angles(
    positions: Any, head_size: int, mesh: ProcessMesh, *, base: float = 10000.0, device: str | None = None
) -> Angles:
    """The cosines and sines that `Attention` takes as `angles`, for a plain vector of positions."""
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    angles = np.outer(np.asarray(positions, np.float32), frequencies.astype(np.float32))
    cos, sin = (replicated(wave(angles), mesh, device or "cpu", copy=False) for wave in (np.cos, np.sin))
    return cos, sin


class KeyValueCache:
    """The keys and values of up to `capacity` positions, for all attention layers of a model.

    Its tensors keep their shapes, so every token after the first reuses the same plans.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._layers: dict[Module, list[DistTensor]] = {}
        self._step: dict[ProcessMesh, tuple[DistTensor, DistTensor]] = {}
        self._positions = np.arange(0)

    def advance(self, count: int) -> np.ndarray:
        """Begin a forward pass over `count` more tokens, and give their positions."""
        if self.length + count > self.capacity:
            raise ArgumentError(
                f"{self.length + count} tokens do not fit a cache of capacity {self.capacity}"
            )
        self._positions = np.arange(self.length, self.length + count)
        self.length += count
        self._step.clear()
        return self._positions

    def _extended(self, layer: Module, q: DistTensor, *new: DistTensor) -> tuple[DistTensor, ...]:
        """The layer's keys and values with the new ones among them, and the mask of what each query sees."""
        model = new[0]
        if model.shape[2] != len(self._positions):
            raise ArgumentError(f"call cache.advance({model.shape[2]}) once before each forward pass")
        if model.mesh not in self._step:
            seen = np.arange(self.capacity) <= self._positions[:, None]
            self._step[model.mesh] = as_tensor(self._positions, model), as_tensor(seen, model)
        if layer not in self._layers:
            shape, attr = (*model.shape[:2], self.capacity, model.shape[3]), _cache_layout(q, model.shape[1])
            self._layers[layer] = [zeros(shape, q.mesh, attr, dtype=x.dtype, device=x.device) for x in new]
        positions, mask = self._step[model.mesh]
        for held, x in zip(self._layers[layer], new, strict=True):
            assign(held, store_at(held, x.detach(), positions, layout=held.dist_attr, donate=(0,)))
        return *self._layers[layer], mask


class Attention(Module):
    """Self-attention on (batch, sequence, width).

    `query`, `key` and `value` have weights of shape (width, heads, head size), and `output` has (heads, head
    size, width), so that a split of the heads axis never cuts a head. `options` go to those four layers.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        mesh: ProcessMesh,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        causal: bool = False,
        dropout: float = 0.0,
        **options: Any,
    ) -> None:
        kv_heads = heads if kv_heads is None else kv_heads
        if min(heads, kv_heads) < 1 or heads % kv_heads or (head_size is None and width % heads):
            raise ArgumentError(
                f"{heads} heads must divide the width {width} (or give head_size), "
                f"and be a multiple of the {kv_heads} key-value heads"
            )
        size = head_size or width // heads
        self.causal = causal
        self.query = Linear(width, (heads, size), mesh, **options)
        self.key = Linear(width, (kv_heads, size), mesh, **options)
        self.value = Linear(width, (kv_heads, size), mesh, **options)
        self.output = Linear((heads, size), width, mesh, **options)
        self.dropout = Dropout(dropout, rng=options.get("rng"))

    def forward(
        self,
        x: DistTensor,
        *,
        mask: Any = None,
        angles: Angles | None = None,
        cache: KeyValueCache | None = None,
    ) -> DistTensor:
        """`mask` is that of `sw.attention`. With `cache`, `x` holds only the tokens that are new."""
        q, k, v = (project(x).transpose(0, 2, 1, 3) for project in (self.query, self.key, self.value))
        if angles is not None:
            q, k = rotate(q, *angles, back=False), rotate(k, *angles, back=False)
        if cache is None:
            p = self.dropout.p if self.training else 0.0
            mixed = attention(q, k, v, causal=self.causal, mask=mask, dropout=p, rng=self.dropout.rng)
        elif mask is not None or not self.causal or q.requires_grad:
            raise ArgumentError("a cache is for causal attention without a mask, under sw.no_grad()")
        else:
            k, v, mask = cache._extended(self, q, k, v)
            mixed = attention(q, k, v, mask=mask)
        return self.output(mixed.transpose(0, 2, 1, 3))


def _cache_layout(q: DistTensor, kv_heads: int) -> DistAttr:
    """Beside the queries, so that only new keys travel. Where ranks share a head, each keeps all heads."""
    attr, group = q.dist_attr, q.shape[1] // kv_heads
    cuts = zip(parts(kv_heads, attr.part_count(1)), parts(q.shape[1], attr.part_count(1)), strict=True)
    aligned = all(shared.start * group == own.start for shared, own in cuts)
    return DistAttr.of(q.mesh, (attr.dims_mapping[0], attr.dims_mapping[1] if aligned else (), (), ()))
