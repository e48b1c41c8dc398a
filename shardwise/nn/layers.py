"""The basic layers. Their parameters start replicated on `mesh`; `parallelize` spreads them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError
from shardwise.layout import ProcessMesh, Shape, as_shape
from shardwise.nn.module import Module, tensors_of
from shardwise.ops.creation import full, zeros
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.nn.activations import dropout
from shardwise.ops.nn.embedding import embedding
from shardwise.ops.nn.linear import linear
from shardwise.ops.nn.norms import layer_norm, rms_norm
from shardwise.ops.random import Generator
from shardwise.runtime.access import overwrite, widen_gradient
from shardwise.runtime.tensor import DistTensor

# Ranks build the same layers in the same order, so they agree on this stream without talking.
_default_rng = Generator(0)
_unfilled = False


@contextmanager
def unfilled() -> Iterator[None]:
    """Layers built inside get parameters of zeros that take no memory, for a model too large for one rank.

    Spread them, and then call `load_state_dict` or `initialize`.
    """
    global _unfilled
    before, _unfilled = _unfilled, True
    try:
        yield
    finally:
        _unfilled = before


class _Layer(Module):
    def __init__(
        self,
        shapes: dict[str, Shape | None],
        mesh: ProcessMesh,
        *,
        dtype: Any = np.float32,
        device: str | None = None,
        rng: Generator | None = None,
    ) -> None:
        zero = zeros((), mesh, dtype=dtype, device=device)
        for name, shape in shapes.items():
            param: Any = None if shape is None else np.broadcast_to(zero, shape)
            if param is not None:
                param.requires_grad = True
                widen_gradient(param)
            setattr(self, name, param)
        if not _unfilled:
            self._initialize(rng or _default_rng)

    def _initialize(self, rng: Generator) -> None:
        for name, param in tensors_of(self).items():
            where = {"mesh": param.mesh, "placements": param.dist_attr, "device": param.device}
            overwrite(param, astype(self._start(name, rng, param.shape, where), param.dtype))

    def _start(self, name: str, rng: Generator, shape: Shape, where: dict[str, Any]) -> DistTensor:
        """A parameter's first value. This one suits norms."""
        return full(shape, int(name == "weight"), dtype=np.float32, **where)


def initialize(module: Module, rng: Generator) -> None:
    """Give the layers in `module` fresh parameters. Each rank draws its part; no layout changes them."""
    for _, layer in module.named_modules():
        if isinstance(layer, _Layer):
            layer._initialize(rng)


class Linear(_Layer):
    """x @ weight + bias, with a weight of shape (inputs, outputs).

    Either may be a shape, such as (heads, head size), so that a split follows its axes. Like all layers with
    parameters, it takes the options `dtype`, `device` and `rng`.
    """

    weight: DistTensor
    bias: DistTensor | None

    def __init__(
        self, inputs: Any, outputs: Any, mesh: ProcessMesh, *, bias: bool = True, **options: Any
    ) -> None:
        self.inputs, self.outputs = as_shape(inputs), as_shape(outputs)
        shapes = {"weight": self.inputs + self.outputs, "bias": self.outputs if bias else None}
        super().__init__(shapes, mesh, **options)

    def _start(self, name: str, rng: Generator, shape: Shape, where: dict[str, Any]) -> DistTensor:
        bound = max(math.prod(self.inputs), 1) ** -0.5
        return rng.uniform(-bound, bound, shape, dtype=np.float32, **where)

    def forward(self, x: Any) -> DistTensor:
        return linear(x, self.weight, self.bias, axes=len(self.inputs))


class Embedding(_Layer):
    """A table of `count` rows; see `sw.embedding`."""

    weight: DistTensor

    def __init__(
        self,
        count: int,
        width: int,
        mesh: ProcessMesh,
        *,
        padding_idx: int | None = None,
        sparse: bool = False,
        **options: Any,
    ) -> None:
        self.padding_idx, self.sparse = padding_idx, sparse
        super().__init__({"weight": (count, width)}, mesh, **options)

    def _start(self, name: str, rng: Generator, shape: Shape, where: dict[str, Any]) -> DistTensor:
        return rng.normal(shape, dtype=np.float32, **where)

    def forward(self, ids: Any) -> DistTensor:
        return embedding(ids, self.weight, padding_idx=self.padding_idx, sparse=self.sparse)


class LayerNorm(_Layer):
    """Normalizes the last axis; see `sw.layer_norm`."""

    weight: DistTensor
    bias: DistTensor

    def __init__(self, width: int, mesh: ProcessMesh, *, eps: float = 1e-5, **options: Any) -> None:
        self.eps = eps
        super().__init__({"weight": (width,), "bias": (width,)}, mesh, **options)

    def forward(self, x: Any) -> DistTensor:
        return layer_norm(x, self.weight, self.bias, eps=self.eps)


class RMSNorm(_Layer):
    """Scales the last axis to a root mean square of one; see `sw.rms_norm`."""

    weight: DistTensor

    def __init__(self, width: int, mesh: ProcessMesh, *, eps: float = 1e-6, **options: Any) -> None:
        self.eps = eps
        super().__init__({"weight": (width,)}, mesh, **options)

    def forward(self, x: Any) -> DistTensor:
        return rms_norm(x, self.weight, eps=self.eps)


class Dropout(Module):
    """Drops elements with probability `p` while training. Save `rng.state` to resume a run exactly."""

    def __init__(self, p: float, *, rng: Generator | None = None) -> None:
        if not 0 <= p <= 1:
            raise ArgumentError(f"a dropout probability lies between 0 and 1, not at {p!r}")
        self.p, self.rng = p, rng or _default_rng

    def forward(self, x: DistTensor) -> DistTensor:
        return dropout(x, self.p, rng=self.rng) if self.training and self.p else x
