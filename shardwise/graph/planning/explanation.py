"""`sw.explain`: what a function will send, compute and hold, from shapes alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from shardwise.comm.log import CommLog, format_table
from shardwise.errors import LayoutError
from shardwise.graph.planning import costs
from shardwise.graph.planning.dry_run import DryRun
from shardwise.graph.planning.timing import Rates, seconds
from shardwise.graph.planning.trace import Trace


class Explanation(CommLog):
    """The `comm_log` that one rank would record in a call of the compiled function, and more."""

    def __init__(self, trace: Trace, rank: int | None = None) -> None:
        super().__init__()
        self.program = program = trace.optimized()
        values = [*trace.program.inputs, *(node.output for node in trace.program.nodes)]
        meshes = list(dict.fromkeys(value.spec.mesh for value in values))
        # No rank of a mesh has larger blocks than the first.
        self.rank = meshes[0].ranks[0] if rank is None else rank
        if not any(self.rank in mesh for mesh in meshes):
            raise LayoutError(f"rank {rank} is in none of the function's meshes, {meshes}")
        self.events = costs.events(program, self.rank)
        self.flops = costs.flops(program, self.rank)
        self.peak_bytes = costs.peak_bytes(program, self.rank, trace.replaced())
        self._meshes = meshes

    def seconds(self, **rates: Any) -> float:
        """A rough time for one call. `rates` are those of `sw.auto_shard`."""
        return seconds(self.program, self.rank, Rates.of(rates, self._meshes))

    def __str__(self) -> str:
        times: Counter[tuple[str, ...]] = Counter()
        received: Counter[tuple[str, ...]] = Counter()
        estimated = set()
        for event in self.events:
            row = (event.kind, ",".join(event.mesh_dims), event.op, event.source)
            if event.is_estimate:
                estimated.add(row)
            times[row] += 1
            received[row] += event.bytes_received
        rows = [
            (*row, str(count), f"{'~' * (row in estimated)}{received[row]:,}") for row, count in times.items()
        ]
        header = ("kind", "mesh dims", "op", "source", "times", "bytes received")
        summary = (
            f"rank {self.rank} receives {format_bytes(self.bytes_received)} in {len(self.events)} transfers, "
            f"computes {self.flops:.3g} FLOPs, and holds at most {format_bytes(self.peak_bytes)}"
        )
        if estimated:
            summary += "\n~ marks an estimate: the size depends on the data, taken here to be evenly spread"
        return f"{format_table(header, rows, right=2)}\n{summary}" if rows else summary

    __repr__ = __str__


def explain(fn: Callable[..., Any], *args: Any, rank: int | None = None) -> Explanation:
    """What `sw.compile(fn)(*args)` would cost a rank, by default the mesh's first. Runs and changes nothing.

    Arguments may be `TensorSpec`s, and tensors may come from `sw.shapes_only()`: then no MPI is needed.
    """
    return Explanation(DryRun(fn, args).first, rank)


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            break
        count /= 1024 if unit != "TiB" else 1
    return f"{count:.0f} bytes" if unit == "bytes" else f"{count:.1f} {unit}"
