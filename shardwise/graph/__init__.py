"""Whole programs: recording ops, rewriting and running them, and planning layouts from shapes alone."""

from shardwise.graph.planning.completion import annotate, complete
from shardwise.graph.planning.dry_run import shapes_only
from shardwise.graph.planning.explanation import explain
from shardwise.graph.planning.search import auto_shard
from shardwise.graph.recording.compiled import compile

__all__ = ["annotate", "auto_shard", "compile", "complete", "explain", "shapes_only"]
