"""A fine-tuning step, and checkpoints from which a run continues on any mesh."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import shardwise as sw
from shardwise import DistTensor
from shardwise.errors import ArgumentError
from shardwise.examples.language.decoder import Decoder
from shardwise.examples.language.layouts import INPUTS, ranks_along
from shardwise.io import list_tensors
from shardwise.optim import AdamW


def train_step(
    model: Decoder,
    optimizer: AdamW,
    tokens: np.ndarray,
    *,
    micro_batches: int = 1,
    max_norm: float | None = 1.0,
) -> DistTensor:
    """Learn to predict each next token in `tokens`, which every rank passes whole. Returns the mean loss."""
    if not 0 < micro_batches <= len(tokens) or len(tokens) % micro_batches:
        raise ArgumentError(
            f"a batch of {len(tokens)} does not split into {micro_batches} equal micro-batches"
        )
    table = model.tokens.weight
    placements = {dim: shard for dim, shard in INPUTS.items() if ranks_along(table.mesh, dim) > 1}
    split = partial(sw.shard_tensor, mesh=table.mesh, placements=placements, device=table.device)
    size = len(tokens) // micro_batches
    parts = [tokens[start : start + size] for start in range(0, len(tokens), size)]
    inputs, targets = [split(part[:, :-1]) for part in parts], [split(part[:, 1:]) for part in parts]
    loss = model.pipeline(tokens.shape[1] - 1).backward(inputs, targets, next_token_loss)
    if max_norm is not None:
        sw.optim.clip_grad_norm(optimizer.params, max_norm)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def next_token_loss(logits: DistTensor, targets: DistTensor) -> DistTensor:
    return sw.cross_entropy(logits.astype(np.float32) if logits.itemsize < 4 else logits, targets)


def save_run(path: str | Path, model: Decoder, optimizer: AdamW, progress: dict[str, Any]) -> None:
    """The optimizer must have been made from `model.named_parameters()`."""
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "progress": progress}
    sw.save(path, {**state, "rngs": [rng.state for rng in model.rngs]})


def resume(path: str | Path, model: Decoder, optimizer: AdamW | None = None) -> dict[str, Any]:
    """Load what `save_run` wrote, and return its `progress`. Without an optimizer, only the weights."""
    mesh, params = model.tokens.weight.mesh, dict(model.named_parameters())
    stored = list_tensors(path)
    layouts = {f"model.{name}": param.dist_attr for name, param in params.items()}
    if any(getattr(stored.get(f"model.{name}"), "shape", None) != p.shape for name, p in params.items()):
        raise ArgumentError(
            f"{path} is not a checkpoint of this model; use the model that it was trained from"
        )
    if optimizer is None:
        weights = sw.load(path, mesh, layouts, only=layouts)
        model.load_state_dict({name: weights[f"model.{name}"] for name in params})
        return {}
    for name in stored:
        owner = name.removeprefix("optimizer.state.").rpartition(".")[0]
        if owner in params:
            layouts[name] = params[owner].dist_attr
    saved = sw.load(path, mesh, layouts)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    for rng, state in zip(model.rngs, saved["rngs"], strict=True):
        rng.state = state
    return saved["progress"]
