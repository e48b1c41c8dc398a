"""Optimizers and gradient clipping, for parameters in any layouts and on any meshes."""

from shardwise.optim.adamw import AdamW
from shardwise.optim.gradients import clip_grad_norm
from shardwise.optim.sgd import SGD

__all__ = ["SGD", "AdamW", "clip_grad_norm"]
