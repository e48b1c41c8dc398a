"""What `sw.auto_shard` chooses among: a job for each mesh dim, and the layouts that follow from those."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from shardwise.graph.planning.axes import find_families
from shardwise.graph.planning.dry_run import DryRun, Layouts, Planned
from shardwise.graph.program import Value
from shardwise.layout import DistAttr, Placement, ProcessMesh, Replicate, Shard, TensorSpec
from shardwise.ops.nn.updates import split_further
from shardwise.runtime.cost import Product
from shardwise.runtime.tensor import DistTensor


@dataclass(frozen=True)
class Job:
    """What a mesh dim does: split these families, and perhaps fully shard the state that they leave whole."""

    families: frozenset[int] = frozenset()
    shards_state: bool = False
    between: int | None = None
    """A family that splits modules' results between the ops of `families`: sequence parallelism."""


Candidate = tuple[Job, ...]


class Space:
    def __init__(self, run: DryRun, mesh: ProcessMesh) -> None:
        self.mesh = mesh
        self.whole = {t: t._spec.with_attr(DistAttr(mesh, [-1] * t.ndim)) for t in run.tensors}
        self._unplanned: dict[Any, Planned | None] = {
            module: None for module, _ in run.first.results if type(module._output_placements) is Planned
        }
        trace = run.trace(Layouts(self.whole, self._unplanned))
        self.families = find_families(trace)
        self.updated = set(trace.changed)
        self.data = {t for t in trace.arguments if not t.requires_grad} - self.updated
        self.of_data = [at for at, family in enumerate(self.families) if self.data & family.axes.keys()]
        self._producers, self._readers = trace.program.producers(), trace.program.readers()
        # Placements that the user gave a module stay.
        self._results = [
            (module, value)
            for module, value in trace.results
            if module._output_placements is None or module in self._unplanned
        ]

    def roles(self) -> list[frozenset[int]]:
        """Sets of families that never meet in an op: two around the data's axes, and one of the weights'."""
        others = [at for at in range(len(self.families)) if at not in self.of_data]
        multiplied = [
            at
            for at, family in enumerate(self.families)
            if any(isinstance(node.call.op.cost, Product) for node in family.nodes)
        ]
        roles = []
        for seed in [*self.of_data[:2], *others][:3]:
            role = {seed}
            for at in multiplied:
                if all(self.families[at].suits(self.families[member]) for member in role):
                    role.add(at)
            roles.append(frozenset(role))
        return list(dict.fromkeys(roles))

    def with_family(self, families: frozenset[int], new: int) -> frozenset[int]:
        """In place of those that it meets."""
        return frozenset([new, *(at for at in families if self.families[at].suits(self.families[new]))])

    def fully_sharded(self, candidate: Candidate) -> Candidate:
        return tuple(
            replace(job, shards_state=True) if size > 1 and not self._splits_weights(job) else job
            for job, size in zip(candidate, self.mesh.shape, strict=True)
        )

    def scattered(self, candidate: Candidate) -> Candidate:
        """With sequence parallelism on the dims that split weights, along the axis that they cut best."""
        dims = [dim for dim, job in enumerate(candidate) if self._splits_weights(job)]

        def unevenness(at: int) -> tuple[float, int]:
            tensor, axis = next(iter(self.families[at].axes.items()))
            before = self.mesh.count([dim for dim, job in enumerate(candidate) if at in job.families])
            length, parts = math.ceil(tensor.shape[axis] / before), self.mesh.count(dims)
            return math.ceil(length / parts) * parts / length, before

        between = min(self.of_data, key=unevenness, default=None) if self._results else None
        return tuple(
            replace(job, between=between) if dim in dims else job for dim, job in enumerate(candidate)
        )

    def _splits_weights(self, job: Job) -> bool:
        return bool(job.families) and job.families.isdisjoint(self.of_data)

    def layouts(self, candidate: Candidate) -> Layouts:
        specs = {tensor: self._spec(tensor, candidate) for tensor in self.whole}
        return Layouts(specs, self._unplanned | self._outputs(candidate))

    def _spec(self, tensor: DistTensor, candidate: Candidate) -> TensorSpec:
        mapping: list[tuple[int, ...]] = [()] * tensor.ndim
        spare = []
        for dim, job in enumerate(candidate):
            axes = [axis for f in job.families if (axis := self.families[f].axes.get(tensor)) is not None]
            if axes:
                mapping[min(axes)] += (dim,)
            elif job.shards_state and tensor.ndim and tensor not in self.data:
                spare.append(dim)
        attr = DistAttr.of(self.mesh, tuple(mapping))
        if not spare:
            return self.whole[tensor].with_attr(attr)
        # An optimizer's state is only ever used in its parts; a parameter is gathered.
        gathered = attr if tensor.requires_grad or tensor not in self.updated else None
        stored = split_further(attr, tensor.shape, tuple(spare))
        return TensorSpec(tensor.shape, stored, tensor.dtype, tensor.device, gathered)

    def _outputs(self, candidate: Candidate) -> dict[Any, Planned]:
        """For the innermost module that returns each value, if all its calls want the same."""
        jobs = {
            name: job
            for name, job in zip(self.mesh.dim_names, candidate, strict=True)
            if job.between is not None
        }
        wishes: dict[Any, list[Planned]] = {}
        taken = set()
        for module, value in self._results if jobs else ():
            found = (
                {}
                if value is None or value in taken
                else {n: self._placement(value, j) for n, j in jobs.items()}
            )
            wishes.setdefault(module, []).append(Planned({n: p for n, p in found.items() if p is not None}))
            taken.add(value)
        return {
            m: calls[0] for m, calls in wishes.items() if calls[0] and calls.count(calls[0]) == len(calls)
        }

    def _placement(self, value: Value, job: Job) -> Placement | None:
        """A sum that the job's ops leave is scattered, and what they are about to read is gathered."""
        assert job.between is not None
        families, axis = (
            [self.families[at] for at in job.families],
            self.families[job.between].values.get(value),
        )
        if axis is None or any(value in family.values for family in families):
            return None
        leaves = any(self._producers.get(value) in family.nodes for family in families)
        enters = any(node in family.nodes for family in families for node in self._readers[value])
        return None if leaves == enters else Shard(axis) if leaves else Replicate()
