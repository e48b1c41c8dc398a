"""`sw.auto_shard`: search for the layouts under which a function is fastest.

Axes that the rules tie together, all through the program, form a class: the batch, a layer's heads, the
vocabulary. Splitting a whole class on a mesh dim needs no reshard inside it, so the search only chooses
classes for each mesh dim. Every candidate is priced by tracing it, so the price is that of the real program.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError, LayoutError
from shardwise.graph.planning.axes import find_families
from shardwise.graph.planning.dry_run import DryRun, Specs
from shardwise.graph.planning.explanation import Explanation, Rates, format_bytes
from shardwise.graph.planning.layouts import Plan
from shardwise.layout import DistAttr, ProcessMesh, TensorSpec
from shardwise.ops.nn.updates import split_further
from shardwise.runtime.tensor import DistTensor

# A smaller share of the time is within the error of the estimate, and not worth a stranger plan.
LEAST_GAIN = 0.01


@dataclass(frozen=True)
class Job:
    """What a mesh dim does: split these families, and perhaps fully shard the state that they leave whole."""

    families: frozenset[int] = frozenset()
    shards_state: bool = False


Candidate = tuple[Job, ...]
Price = tuple[float, float]
"""The memory that a candidate needs if that is too much, or else 0; then its time."""


def auto_shard(
    fn: Callable[..., Any],
    *args: Any,
    mesh: ProcessMesh | None = None,
    memory_limit: float | None = None,
    **rates: float,
) -> Plan:
    """Layouts for the arguments of `fn`, and the parameters and state it uses, that make a call fastest.

    `memory_limit` is in bytes a rank, and `mesh` is by default that of the tensors. `rates` are `latency`
    (seconds a transfer), `bandwidth` and `memory_bandwidth` (bytes a second) and `flop_rate`, all for a rank.
    """
    limit = math.inf if memory_limit is None else memory_limit
    if not isinstance(limit, int | float | np.number) or not limit > 0:
        raise ArgumentError(f"memory_limit is a positive number of bytes, not {limit!r}")
    if unknown := rates.keys() - vars(Rates()):
        raise ArgumentError(f"auto_shard has no option {min(unknown)!r}; the rates are {list(vars(Rates()))}")
    Rates(**rates)
    run = DryRun(fn, args)
    meshes = list(dict.fromkeys(tensor.mesh for tensor in run.tensors))
    if mesh is None and len(meshes) != 1:
        raise LayoutError(f"the function's tensors are on {len(meshes)} meshes; choose one with mesh=")

    def price(specs: Specs) -> Price:
        cost = Explanation(run.trace(specs))
        return cost.peak_bytes if cost.peak_bytes > limit else 0, cost.seconds(**rates)

    search = _Search(run, meshes[0] if mesh is None else mesh, price)
    found = [search.specs(search.best())]
    if meshes == [search.mesh]:
        found.append({tensor: tensor._spec for tensor in run.tensors})
    (needed, _), specs = min(((price(specs), specs) for specs in found), key=lambda pair: pair[0])
    if needed:
        raise LayoutError(
            f"no layout that was found fits in {format_bytes(limit)} a rank; the smallest needs "
            f"{format_bytes(needed)} (memory_limit={needed}). Use more ranks or a smaller batch"
        )
    return Plan(run, specs)


class _Search:
    def __init__(self, run: DryRun, mesh: ProcessMesh, price: Callable[[Specs], Price]) -> None:
        self.mesh, self._price = mesh, price
        self._prices: dict[tuple[TensorSpec, ...], Price] = {}
        self.whole = {t: t._spec.with_attr(DistAttr(mesh, [-1] * t.ndim)) for t in run.tensors}
        trace = run.trace(self.whole)
        self.families = find_families(trace)
        self.updated = set(trace.changed)
        self.data = {t for t in trace.arguments if not t.requires_grad} - self.updated
        self.idle: Candidate = (Job(),) * mesh.ndim
        self.dims = [dim for dim in range(mesh.ndim) if mesh.shape[dim] > 1]

    def best(self) -> Candidate:
        by_size = {self.mesh.shape[dim]: dim for dim in reversed(self.dims)}
        jobs = {size: self._good_jobs(dim) for size, dim in by_size.items()}

        def with_other_jobs(start: Candidate) -> Iterator[Candidate]:
            for dims in itertools.combinations(self.dims, min(2, len(self.dims))):
                sizes = {self.mesh.shape[dim] for dim in dims}
                pairs = itertools.product(*(enumerate(jobs[self.mesh.shape[dim]]) for dim in dims))
                for pair in pairs:
                    # Dims of one size can trade places.
                    if len(sizes) != 1 or pair[0][0] <= pair[-1][0]:
                        yield _changed(start, {dim: job for dim, (_, job) in zip(dims, pair, strict=True)})

        best = self._descend(self.idle, with_other_jobs)
        return self._descend(best, self._neighbors, _is_clearly_less)

    def _good_jobs(self, dim: int) -> list[Job]:
        """For a dim on its own: families that pay off together and never meet, grown from the best ones."""

        def alone(families: Iterable[int]) -> Price:
            return self.price(_changed(self.idle, {dim: Job(frozenset(families))}))

        useful = [
            family for family in range(len(self.families)) if _is_clearly_less(alone([family]), alone([]))
        ]
        useful.sort(key=lambda family: alone([family]))
        groups: list[frozenset[int]] = []
        for seed in useful:
            if len(groups) < 3 and not any(seed in group for group in groups):
                group = frozenset([seed])
                for family in useful:
                    if all(self.families[family].suits(self.families[member]) for member in group):
                        group = min(group, group | {family}, key=alone)
                groups.append(group)
        is_tight = alone([])[0] > 0
        return [
            Job(group, flag) for group in [*groups, frozenset()] for flag in (False, True)[: 1 + is_tight]
        ]

    def _neighbors(self, start: Candidate) -> Iterator[Candidate]:
        for dim in self.dims:
            job = start[dim]
            yield _changed(start, {dim: Job(job.families, not job.shards_state)})
            for family in range(len(self.families)):
                yield _changed(start, {dim: Job(job.families ^ {family}, job.shards_state)})

    def _descend(
        self,
        start: Candidate,
        neighbors: Callable[[Candidate], Iterator[Candidate]],
        is_less: Callable[[Price, Price], bool] = operator.lt,
    ) -> Candidate:
        while is_less(self.price(best := min([start, *neighbors(start)], key=self.price)), self.price(start)):
            start = best
        return start

    def price(self, candidate: Candidate) -> Price:
        specs = self.specs(candidate)
        key = tuple(specs.values())
        if key not in self._prices:
            self._prices[key] = self._price(specs)
        return self._prices[key]

    def specs(self, candidate: Candidate) -> Specs:
        return {tensor: self._spec(tensor, candidate) for tensor in self.whole}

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


def _is_clearly_less(new: Price, old: Price) -> bool:
    return new < (old[0], old[1] * (1 - LEAST_GAIN))


def _changed(candidate: Candidate, jobs: dict[int, Job]) -> Candidate:
    return tuple(jobs.get(dim, job) for dim, job in enumerate(candidate))
