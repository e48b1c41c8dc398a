"""Generating text, one token at a time, with a key-value cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

import shardwise as sw
from shardwise import nn
from shardwise.errors import ArgumentError
from shardwise.examples.language.decoder import Decoder


def generate(
    model: Decoder, prompt: Sequence[int], count: int, *, temperature: float = 0.0, seed: int = 0
) -> Iterator[int]:
    """Up to `count` tokens after `prompt`, the same on every rank. At temperature 0, always the likeliest."""
    if not len(prompt) or len(prompt) + count > model.config.context:
        raise ArgumentError(
            f"a prompt of {len(prompt)} tokens and {count} more do not fit: "
            f"the prompt needs at least one, and the model takes {model.config.context} in all"
        )
    if (window := model.config.window) and len(prompt) + count > window:
        raise ArgumentError(
            f"the model has a sliding_window or attention_chunk_size of {window}, which this example does "
            f"not implement; keep the prompt and the new tokens within {window}"
        )
    if not temperature >= 0:
        raise ArgumentError(f"the temperature cannot be {temperature}")
    rng, cache, ids = np.random.default_rng(seed), nn.KeyValueCache(len(prompt) + count), list(prompt)
    was_training = model.training
    model.eval()
    try:
        for _ in range(count):
            with sw.no_grad():
                logits = model(np.array([ids]), cache).numpy(everywhere=True)[0, 0]
            if temperature:
                # The largest logit under Gumbel noise is a draw from the softmax.
                logits = logits + temperature * rng.gumbel(size=logits.shape)
            ids = [int(logits.argmax())]
            if ids[0] in model.config.end_tokens:
                return
            yield ids[0]
    finally:
        model.train(was_training)
