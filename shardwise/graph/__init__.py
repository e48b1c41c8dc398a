"""Whole programs: tracing, rewrite passes, replay, and planning layouts from shapes alone."""

from shardwise.graph.compiled import compile

__all__ = ["compile"]
