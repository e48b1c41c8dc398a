"""Counting a block's elements, or adding up their weights, by bin."""

from __future__ import annotations

from typing import Any

from shardwise.backend.devices import Array, array_module
from shardwise.kernels.registry import accelerated


@accelerated(work=lambda *_: 0)
def bincount(ids: Array, weights: Array | None, length: int) -> Array:
    return array_module(ids).bincount(ids, weights, length)


@accelerated(work=lambda *_: 0)
def histogram(a: Array, bins: Any, span: Any, weights: Array | None) -> tuple[Array, Array]:
    return array_module(a).histogram(a, bins, span, weights=weights)
