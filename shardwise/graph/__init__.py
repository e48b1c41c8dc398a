"""Whole programs: tracing, rewrite passes, replay, and planning layouts from shapes alone."""

from shardwise.graph.compiled import compile
from shardwise.graph.completion import annotate, complete
from shardwise.graph.dry_run import shapes_only
from shardwise.graph.explanation import explain
from shardwise.graph.search import auto_shard

__all__ = ["annotate", "auto_shard", "compile", "complete", "explain", "shapes_only"]
