"""How long a rank takes for a program, at given rates. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from shardwise.comm.plan import Step
from shardwise.errors import ArgumentError
from shardwise.graph.planning import costs
from shardwise.graph.program import Node, Program, Value
from shardwise.layout import ProcessMesh

PerDim = float | Mapping[str, float] | Sequence[float]


@dataclass(frozen=True)
class Rates:
    """How fast a rank is. The defaults suit a few CPU cores on a fast network."""

    latency: PerDim = 5e-6
    """Seconds for each transfer."""
    bandwidth: PerDim = 5e9
    """Bytes received a second."""
    flop_rate: float = 1e11
    memory_bandwidth: float = 2e10
    overlap: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any], meshes: Sequence[ProcessMesh]) -> Rates:
        """From a user's options. A list has a rate for each dim of the mesh with the most."""
        known, options = [field.name for field in fields(cls)], dict(options)
        names = list(dict.fromkeys(name for mesh in meshes for name in mesh.dim_names))
        for option, given in options.items():
            if option not in known:
                raise ArgumentError(f"there is no option {option!r}; the rates are {known}")
            numbers = [given]
            if option in ("latency", "bandwidth") and isinstance(given, Mapping | list | tuple):
                if not isinstance(given, Mapping):
                    dims = max((mesh.dim_names for mesh in meshes), key=len)
                    if len(given) != len(dims):
                        raise ArgumentError(f"{option} needs a number for each of {dims}, not {given!r}")
                    given = options[option] = dict(zip(dims, given, strict=True))
                if unknown := [name for name in given if name not in names]:
                    raise ArgumentError(f"{option} names the mesh dim {unknown[0]!r}, but there are {names}")
                numbers = list(given.values())
            for number in numbers if option != "overlap" else ():
                if not isinstance(number, Real) or not (
                    float(number) > 0 or (option, number) == ("latency", 0)
                ):
                    raise ArgumentError(f"{option} must be a positive number, not {number!r}")
        if options.get("overlap", False) not in (False, True):
            raise ArgumentError(f"overlap is True or False, not {options['overlap']!r}")
        return cls(**options)

    def link(self, dims: Sequence[str]) -> tuple[float, float]:
        """Latency and bandwidth across these mesh dims: those of the slowest."""

        def each(given: Any, default: Any) -> list[float]:
            if not isinstance(given, Mapping):
                return [given]
            return [given.get(dim, default) for dim in dims or given] or [default]

        return max(each(self.latency, Rates.latency)), min(each(self.bandwidth, Rates.bandwidth))


def seconds(program: Program, rank: int, rates: Rates) -> float:
    work, travel = {}, {}
    for call, node in {node.call: node for node in program.nodes}.items():
        work[call] = (
            costs.node_flops(node, rank) / rates.flop_rate
            + costs.touched_bytes(call, rank) / rates.memory_bandwidth
        )
        steps = [step for step in costs.steps(call, rank) if step.kind != "local"]
        travel[call] = [(step.mesh_dims, _step_seconds(step, rates)) for step in steps]
    if not rates.overlap:
        counts = Counter(node.call for node in program.nodes)
        return sum(n * (work[call] + sum(time for _, time in travel[call])) for call, n in counts.items())

    # One clock for the kernels and one for each mesh dim. Only a kernel that reads a transfer waits for it.
    clock = 0.0
    links: dict[str, float] = {}
    ready: dict[Value, float] = {}
    for node in _transfers_first(program, {call for call in travel if travel[call] and not work[call]}):
        done = max([ready.get(value, 0.0) for value in node.inputs], default=0.0)
        for dims, time in travel[node.call]:
            done = max([done, *(links.get(dim, 0.0) for dim in dims)]) + time
            links.update(dict.fromkeys(dims, done))
        if work[node.call]:
            done = clock = max(clock, done) + work[node.call]
        ready.update(dict.fromkeys(node.results, done))
    return max([clock, *ready.values()])


def _step_seconds(step: Step, rates: Rates) -> float:
    latency, bandwidth = rates.link(step.mesh_dims)
    return latency + step.bytes_received / bandwidth


def _transfers_first(program: Program, transfers: set[Any]) -> Iterator[Node]:
    """The nodes, with each transfer of a computed value right after the op that computes it."""
    producers = program.producers()
    early = {
        node: producers[node.inputs[0]]
        for node in program.nodes
        if node.call in transfers and len(node.inputs) == 1 and node.inputs[0] in producers
    }
    after: dict[Node, list[Node]] = {}
    for node, producer in early.items():
        after.setdefault(producer, []).append(node)
    stack = [node for node in reversed(program.nodes) if node not in early]
    while stack:
        yield (node := stack.pop())
        stack += reversed(after.get(node, ()))
