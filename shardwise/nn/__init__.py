"""Layers, and the ways to spread a model over a mesh. Model code holds no collectives."""

from shardwise.nn.attention import Attention, KeyValueCache, rotary_angles
from shardwise.nn.experts import MixtureOfExperts
from shardwise.nn.layers import Dropout, Embedding, LayerNorm, Linear, RMSNorm, initialize, unfilled
from shardwise.nn.module import Module
from shardwise.nn.parallel import fully_shard, parallelize, reduce_gradients_as
from shardwise.nn.pipeline import Pipeline
from shardwise.nn.recomputation import recompute

__all__ = [
    "Attention",
    "Dropout",
    "Embedding",
    "KeyValueCache",
    "LayerNorm",
    "Linear",
    "MixtureOfExperts",
    "Module",
    "Pipeline",
    "RMSNorm",
    "fully_shard",
    "initialize",
    "parallelize",
    "recompute",
    "reduce_gradients_as",
    "rotary_angles",
    "unfilled",
]
