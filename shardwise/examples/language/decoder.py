"""A decoder-only transformer. It is written for one process: layouts come from its parameters and inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

import numpy as np

import shardwise as sw
from shardwise import DistTensor, ProcessMesh, nn
from shardwise.errors import ArgumentError


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    layers: int
    heads: int
    hidden: int
    context: int
    """The most positions that the model can take."""
    kv_heads: int | None = None
    head_size: int | None = None
    rotary_base: float | None = None
    eps: float = 1e-5
    tied: bool = True
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    end_tokens: tuple[int, ...] = ()
    padding_token: int | None = None
    """Looking it up gives the table no gradient. A negative one counts from the end."""
    window: int | None = None
    """Beyond this many tokens, transformers forgets the earliest while it generates."""


class Source(NamedTuple):
    """A published tensor, and the parameters whose elements lie side by side along its last axis."""

    name: str
    params: Sequence[str]
    transposed: bool = False


class Block(nn.Module):
    def __init__(
        self, norms: list[nn.Module], attention: nn.Attention, mlp: nn.Module, dropout: nn.Dropout
    ) -> None:
        self.attention_norm, self.attention = norms[0], attention
        self.mlp_norm, self.mlp = norms[1], mlp
        self.dropout = dropout

    def forward(self, x: DistTensor, **context: Any) -> DistTensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), **context))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Decoder(nn.Module):
    """A family of models fills in the class attributes and the methods that follow `__init__`."""

    model_type: ClassVar[str]
    default_model: ClassVar[str]
    prefix: ClassVar[str]
    """What some published files put before their tensors' names."""
    table: ClassVar[str] = ""
    """The published name of the token embeddings."""
    norm_layer: ClassVar[Callable[..., nn.Module]]
    mlp_layer: ClassVar[Callable[..., nn.Module]]
    has_bias: ClassVar[bool]
    inert_settings: ClassVar[tuple[str, ...]] = ()
    """Keys of config.json that change no result."""
    inert_tensors: ClassVar[tuple[str, ...]] = ()
    """How the names end of stored tensors that only repeat what the code computes."""

    recomputes = False
    """Whether each block's activations are computed again in `backward`, and not kept."""

    def __init__(self, config: Config, mesh: ProcessMesh, *, seed: int = 0, **options: Any) -> None:
        """`options` are the parameters' `dtype` and `device`."""
        self.config = config
        # With a stream for each block, dropout does not depend on the order in which a pipeline runs them.
        self.rngs = [sw.random.default_rng([seed, index]) for index in range(config.layers + 1)]
        family, width, outer = type(self), config.width, {**options, "rng": self.rngs[0]}
        self.tokens = nn.Embedding(config.vocabulary, width, mesh, **outer)
        self.positions = None if config.rotary_base else nn.Embedding(config.context, width, mesh, **outer)
        self.dropout = nn.Dropout(config.embedding_dropout, rng=self.rngs[0])
        heads = {"kv_heads": config.kv_heads, "head_size": config.head_size, "bias": self.has_bias}
        self.blocks = [
            Block(
                [family.norm_layer(width, mesh, eps=config.eps, **options) for _ in range(2)],
                nn.Attention(
                    width,
                    config.heads,
                    mesh,
                    causal=True,
                    dropout=config.attention_dropout,
                    rng=rng,
                    **heads,
                    **options,
                ),
                family.mlp_layer(width, config.hidden, mesh, rng=rng, **options),
                nn.Dropout(config.residual_dropout, rng=rng),
            )
            for rng in self.rngs[1:]
        ]
        self.norm = family.norm_layer(width, mesh, eps=config.eps, **options)
        self.head = self.tokens if config.tied else nn.Embedding(config.vocabulary, width, mesh, **outer)

    @staticmethod
    def read_config(published: Mapping[str, Any]) -> Config:
        """From the contents of a Hugging Face config.json. Keys that it never looks up are warned of."""
        raise NotImplementedError

    def sources(self) -> Iterator[Source]:
        raise NotImplementedError

    def forward(self, ids: Any, cache: nn.KeyValueCache | None = None) -> DistTensor:
        """Logits for ids of shape (batch, sequence). With a cache, only those of the last position."""
        return self.pipeline(np.shape(ids)[1], cache)(ids)

    def pipeline(self, length: int, cache: nn.KeyValueCache | None = None) -> nn.Pipeline:
        """The model, cut into stages wherever the next layer lies on another mesh."""
        end = length + (cache.length if cache else 0)
        if end > self.config.context:
            raise ArgumentError(f"this model takes at most {self.config.context} tokens, not {end}")
        positions = cache.advance(length) if cache else np.arange(length)
        steps = [(self.tokens.weight.mesh, partial(self._embed, positions=positions))]
        for mesh, blocks in groupby(self.blocks, lambda block: block.attention.query.weight.mesh):
            steps.append(
                (mesh, partial(self._transform, blocks=list(blocks), positions=positions, cache=cache))
            )
        steps.append((self.head.weight.mesh, partial(self._logits, last_only=cache is not None)))
        stages = groupby(steps, lambda step: step[0])
        return nn.Pipeline([(mesh, partial(_in_turn, [step for _, step in run])) for mesh, run in stages])

    def _embed(self, ids: Any, positions: np.ndarray) -> DistTensor:
        x: Any = self.tokens(ids)
        if (padding := self.config.padding_token) is not None and x.requires_grad:
            padding += self.config.vocabulary * (padding < 0)
            ids = ids if isinstance(ids, DistTensor) else np.asarray(ids)
            x = np.where((ids == padding)[..., None], x.detach(), x)
        return self.dropout(x if self.positions is None else x + self.positions(positions))

    def _transform(self, x: DistTensor, blocks: list[Block], positions: np.ndarray, cache: Any) -> DistTensor:
        angles = None
        if base := self.config.rotary_base:
            size = blocks[0].attention.query.outputs[1]
            angles = nn.rotary_angles(positions, size, x.mesh, base=base, device=x.device)
        for block in blocks:
            run = partial(nn.recompute, block) if self.recomputes else block
            x = run(x, angles=angles, cache=cache)
        return x

    def _logits(self, x: DistTensor, last_only: bool) -> DistTensor:
        x = self.norm(x[:, -1:] if last_only and x.shape[1] > 1 else x)
        return sw.matmul(x, self.head.weight, trans_y=True)


def _in_turn(steps: list[Callable[[Any], DistTensor]], x: Any) -> DistTensor:
    for step in steps:
        x = step(x)
    return x
