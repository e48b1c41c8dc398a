"""`sw.auto_shard`: search for the layouts under which a function is fastest.

Axes that the rules tie together, all through the program, form a class: the batch, a layer's heads, the
vocabulary. Splitting a whole class on a mesh dim needs no reshard inside it, so the search only chooses
classes for each mesh dim. Every candidate is priced by tracing it, so the price is that of the real program.
"""

from __future__ import annotations

import gc
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardwise.comm.log import made_at
from shardwise.errors import ArgumentError, LayoutError
from shardwise.graph.planning import costs
from shardwise.graph.planning.candidates import Candidate, Job, Space
from shardwise.graph.planning.dry_run import DryRun, Layouts
from shardwise.graph.planning.explanation import format_bytes
from shardwise.graph.planning.layouts import Plan
from shardwise.graph.planning.timing import Rates, seconds
from shardwise.layout import ProcessMesh
from shardwise.runtime.mode import switched

# A smaller share of the time is within the error of the estimate, and not worth a stranger plan.
LEAST_GAIN = 0.01
# Refining stops once the candidates have this many ops together. A clock would give ranks different plans.
MOST_OPS = 50_000
# So many of the standard layouts are varied, and so many that fit get an exact price.
FINALISTS = 3
# The passes that a rough price leaves out change the peak, but seldom by more than this factor.
ROUGH_MEMORY = 1.2


class Price(NamedTuple):
    seconds: float
    peak: float

    def under(self, limit: float) -> tuple[float, float]:
        """What fits comes first, by its time; then the rest, by its memory."""
        return self.peak if self.peak > limit else 0, self.seconds


@contextmanager
def _without_collections() -> Iterator[None]:
    """Traces are many small objects, and the garbage collector's passes over them would slow a search."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def auto_shard(
    fn: Callable[..., Any],
    *args: Any,
    mesh: ProcessMesh | None = None,
    memory_limit: float | None = None,
    **rates: Any,
) -> Plan:
    """Layouts for the arguments of `fn`, and the parameters and state it uses, that make a call fastest.

    `memory_limit` is in bytes a rank, and `mesh` is by default that of the tensors. `rates` are `latency`
    (seconds a transfer), `bandwidth` and `memory_bandwidth` (bytes a second) and `flop_rate`, all for a rank.
    The first two may be dicts by mesh dim. With `overlap=True`, transfers count as running beside the work.
    """
    limit = math.inf if memory_limit is None else memory_limit
    if not isinstance(limit, int | float | np.number) or not limit > 0:
        raise ArgumentError(f"memory_limit is a positive number of bytes, not {limit!r}")
    run = DryRun(fn, args)
    meshes = list(dict.fromkeys(tensor.mesh for tensor in run.tensors))
    if mesh is None and len(meshes) != 1:
        raise LayoutError(f"the function's tensors are on {len(meshes)} meshes; choose one with mesh=")
    mesh = meshes[0] if mesh is None else mesh
    search = _Search(run, mesh, Rates.of(rates, [mesh]), limit < math.inf)
    present = [Layouts({tensor: tensor._spec for tensor in run.tensors})] if meshes == [mesh] else []

    def best(found: list[Layouts]) -> Layouts:
        return min([*found, *present], key=lambda layouts: search.price(layouts, True).under(limit))

    layouts = best(search.finalists(limit))
    if search.price(layouts, True).peak > limit:
        # This search does not depend on the limit, so the size that the error names is sure to work.
        layouts = best(search.finalists(0))
    if (needed := search.price(layouts, True).peak) > limit:
        raise LayoutError(
            f"no layout that was found fits in {format_bytes(limit)} a rank; the smallest needs "
            f"{format_bytes(needed)} (memory_limit={needed}). Use more ranks or a smaller batch"
        )
    return Plan(run, layouts)


class _Search:
    def __init__(self, run: DryRun, mesh: ProcessMesh, rates: Rates, counts_memory: bool) -> None:
        self.run, self.mesh, self.rates, self.counts_memory = run, mesh, rates, counts_memory
        self.space = Space(run, mesh)
        self.dims = [dim for dim in range(mesh.ndim) if mesh.shape[dim] > 1]
        self._prices: dict[tuple[Any, ...], Price] = {}
        self._rough: dict[Candidate, Price] = {}

    def price(self, layouts: Layouts, exact: bool) -> Price:
        """Unless `exact`, without the passes that take long and change all candidates much alike."""
        if (key := (exact, layouts.key())) not in self._prices:
            # No source line is looked up while `made_at` has one.
            token = made_at.set("auto_shard")
            try:
                with switched(uses_rings=exact):
                    trace, rank = self.run.trace(layouts), self.mesh.ranks[0]
            finally:
                made_at.reset(token)
            program = trace.optimized() if exact else trace.simplified()
            peak = costs.peak_bytes(program, rank, trace.replaced()) if self.counts_memory else 0
            self._prices[key] = Price(seconds(program, rank, self.rates), peak)
        return self._prices[key]

    def rough(self, candidate: Candidate) -> Price:
        if candidate not in self._rough:
            self._rough[candidate] = self.price(self.space.layouts(candidate), False)
        return self._rough[candidate]

    def finalists(self, limit: float) -> list[Layouts]:
        """The best standard layouts, and what refining makes of the very best."""
        standard = self._standard(limit)
        start = min(standard, key=lambda candidate: self.rough(candidate).under(limit))
        trials = MOST_OPS // max(len(self.run.first.program.nodes), 1) - len(standard)
        found = [self.space.layouts(each) for each in (start, self._refined(start, limit, trials))]
        near = [each for each in standard if self.rough(each).peak <= limit * ROUGH_MEMORY]
        fitting = 0
        for candidate in sorted(near, key=self.rough):
            found.append(self.space.layouts(candidate))
            fitting += self.price(found[-1], True).peak <= limit
            if fitting == FINALISTS:
                break
        return found

    def _standard(self, limit: float) -> list[Candidate]:
        """Data, context or tensor parallelism on each dim; also sequence parallel, fully sharded, or both."""
        plain = list(self._assignments())
        found = dict.fromkeys(plain)

        def vary(starts: list[Candidate], change: Callable[[Candidate], Candidate], tries: int) -> None:
            starts = sorted(starts, key=lambda candidate: self.rough(candidate).seconds)
            for place, start in enumerate([start for start in starts if change(start) not in found]):
                # A variant gains little time, so one of a slow layout is of use only where memory is short.
                best = min(self.rough(candidate).under(limit / ROUGH_MEMORY) for candidate in found)
                if place < tries or (0, self.rough(start).seconds) < best:
                    found[change(start)] = None

        vary(plain, self.space.scattered, FINALISTS - 1)
        # Full sharding sends more. It can only be faster if that is hidden.
        vary(list(found), self.space.fully_sharded, FINALISTS if self.rates.overlap else 0)
        return list(found)

    def _assignments(self) -> Iterator[Candidate]:
        idle = (Job(),) * self.mesh.ndim
        yield idle
        kinds = [(self.mesh.shape[dim], self.rates.link([self.mesh.dim_names[dim]])) for dim in self.dims]
        pairs = [(a, b) for a, b in itertools.combinations(range(len(kinds)), 2) if kinds[a] == kinds[b]]
        roles = self.space.roles()
        for chosen in itertools.product(range(len(roles)), repeat=len(self.dims)):
            # Dims of one size and speed can trade places.
            if all(chosen[a] <= chosen[b] for a, b in pairs):
                yield _changed(idle, {dim: Job(roles[at]) for dim, at in zip(self.dims, chosen, strict=True)})

    def _refined(self, best: Candidate, limit: float, trials: int) -> Candidate:
        """Take each single change that clearly helps, until none does or the trials are used up."""
        seen = {best}
        while len(seen) <= trials:
            new = next((each for each in self._neighbors(best) if each not in seen), None)
            if new is None:
                break
            seen.add(new)
            memory, time = self.rough(best).under(limit)
            if self.rough(new).under(limit) < (memory, time * (1 - LEAST_GAIN)):
                best = new
        return best

    def _neighbors(self, start: Candidate) -> Iterator[Candidate]:
        for dim in self.dims:
            job = start[dim]
            yield _changed(start, {dim: replace(job, shards_state=not job.shards_state)})
        for family, dim in itertools.product(range(len(self.space.families)), self.dims):
            job = start[dim]
            yield _changed(start, {dim: replace(job, families=job.families ^ {family})})
        for family, dim in itertools.product(range(len(self.space.families)), self.dims):
            job = start[dim]
            yield _changed(start, {dim: replace(job, families=self.space.with_family(job.families, family))})


def _changed(candidate: Candidate, jobs: dict[int, Job]) -> Candidate:
    return tuple(jobs.get(dim, job) for dim, job in enumerate(candidate))
