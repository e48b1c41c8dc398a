"""Rewrites that keep a program's values. They depend on specs alone, so every rank makes the same."""

from shardwise.graph.passes.buckets import merge_small_reductions, reuse_small_reductions
from shardwise.graph.passes.bundles import bundle_parameters
from shardwise.graph.passes.fusion import fuse_loops
from shardwise.graph.passes.schedule import schedule_transfers
from shardwise.graph.passes.simplify import drop_dead_code, scatter_reductions, share_repeats
from shardwise.graph.passes.weight_gradients import fuse_weight_gradients
from shardwise.graph.program import Program

_PASSES = (
    drop_dead_code,
    share_repeats,
    scatter_reductions,
    reuse_small_reductions,
    fuse_weight_gradients,
    drop_dead_code,
    fuse_loops,
    merge_small_reductions,
    bundle_parameters,
    schedule_transfers,
)


def optimize(program: Program) -> Program:
    for rewrite in _PASSES:
        program = rewrite(program)
    return program
