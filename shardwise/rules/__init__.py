"""SPMD rules: from an op's signature to the layouts of its inputs, outputs and gradients. Pure."""

from shardwise.rules import generic as _generic  # noqa: F401  (registers its rules)
from shardwise.rules.rule import Rule, SpmdInfo, get_rule, register_rule
from shardwise.rules.signature import Signature

__all__ = ["Rule", "Signature", "SpmdInfo", "get_rule", "register_rule"]
