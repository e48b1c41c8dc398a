"""Optimizers."""

from shardwise.optim.sgd import SGD

__all__ = ["SGD"]
