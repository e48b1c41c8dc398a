"""DistTensor, dispatch, autograd and the ops."""

from shardwise.runtime import autograd, ops  # noqa: F401  (they register DistTensor's methods)
