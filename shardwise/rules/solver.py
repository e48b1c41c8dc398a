"""The one solver: give each mesh dim a job in an op, moving as few bytes as possible."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardwise.comm.plan import reshard_cost
from shardwise.layout import DistAttr, ProcessMesh, TensorSpec
from shardwise.rules.signature import Axes, Factor, Signature, factors_of

# Disputed mesh dims are searched exhaustively, this many at a time.
_DIMS_AT_ONCE = 3


@dataclass(frozen=True)
class Carry:
    """A mesh dim stays partial: these inputs keep their terms, and so do the outputs."""

    inputs: tuple[int, ...]
    reduction: str


@dataclass(frozen=True)
class Choice:
    """Mesh dims that appear in neither mapping are replicated."""

    splits: Mapping[Factor, tuple[int, ...]] = field(default_factory=dict)
    carries: Mapping[int, Carry] = field(default_factory=dict)

    def dims(self) -> set[int]:
        return {*self.carries, *itertools.chain(*self.splits.values())}


Layouts = tuple[list[DistAttr | None], list[DistAttr | None]]


def layouts(signature: Signature, mesh: ProcessMesh, choice: Choice) -> Layouts:
    """The layouts of the inputs and of the outputs under a choice."""
    splits, carries = choice.splits, choice.carries
    reduction = next((carry.reduction for carry in carries.values()), signature.reduction)

    def attr(axes: Axes | None, partial: Sequence[int]) -> DistAttr | None:
        if axes is None:
            return None
        mapping = tuple([splits.get(factor, ()) for factor in axes])
        return DistAttr.of(mesh, mapping, tuple(sorted(partial)), reduction)

    owed = [
        [*carries, *(dim for factor in reduced for dim in splits.get(factor, ()))]
        for reduced in signature.reduced_factors()
    ]
    inputs = [
        attr(axes, owed[signature.addends[index]])
        if index in signature.addends
        else attr(axes, [dim for dim, carry in carries.items() if index in carry.inputs])
        for index, axes in enumerate(signature.inputs)
    ]
    return inputs, [attr(axes, dims) for axes, dims in zip(signature.outputs, owed, strict=True)]


def pin(signature: Signature, layout: DistAttr) -> Choice:
    """The choice under which the first output has `layout`, as far as the op allows."""
    axes = zip(signature.outputs[0] or (), layout.dims_mapping, strict=True)
    splits = {factor: dims for factor, dims in axes if factor is not None}
    if layout.reduction is None:
        return Choice(splits)
    return Choice(splits, dict.fromkeys(layout.partial, Carry(signature.linear[0], layout.reduction)))


def solve(
    signature: Signature,
    mesh: ProcessMesh,
    specs: Sequence[TensorSpec | None],
    dtypes: Sequence[np.dtype | None],
    pinned: Choice | None = None,
) -> Choice:
    """The choice for inputs `specs` and outputs of `dtypes`. What is `pinned` stays as it is."""
    return _Search(signature, mesh, specs, dtypes, pinned or Choice()).run()


class _Search:
    def __init__(
        self,
        signature: Signature,
        mesh: ProcessMesh,
        specs: Sequence[TensorSpec | None],
        dtypes: Sequence[np.dtype | None],
        pinned: Choice,
    ) -> None:
        self.signature, self.mesh, self.pinned = signature, mesh, pinned
        self.specs, self.dtypes = specs, dtypes
        self.wishes: dict[Factor | None, set[tuple[int, ...]]] = {}
        self.claims: dict[int, list[Factor | None]] = {}
        self.sizes: dict[Factor, int] = {}
        self.partial: set[int] = set()
        for index, (spec, axes) in enumerate(zip(specs, signature.inputs, strict=True)):
            if spec is None or axes is None:
                continue
            if index not in signature.addends:
                self.partial.update(spec.attr.partial)
            for factor, dims, length in zip(axes, spec.attr.dims_mapping, spec.shape, strict=True):
                if factor is not None:
                    self.sizes[factor] = min(length, self.sizes.get(factor, length))
                if dims:
                    self.wishes.setdefault(factor, set()).add(dims)
                for dim in dims:
                    if factor not in self.claims.setdefault(dim, []):
                        self.claims[dim].append(factor)

    def run(self) -> Choice:
        choice = self._undisputed()
        in_use = {*self.claims, *self.partial} - self.pinned.dims()
        disputed = sorted(in_use - choice.dims())
        conflict = any(dim in self.claims for dim in disputed)
        for at in range(0, len(disputed), _DIMS_AT_ONCE):
            choice = self._cheapest(list(self._extensions(choice, disputed[at : at + _DIMS_AT_ONCE])))
        can_reopen = conflict and len(disputed) < len(in_use) <= _DIMS_AT_ONCE
        if can_reopen and self._moved(layouts(self.signature, self.mesh, choice)[0]):
            # Once shards have to move, moving undisputed ones with them can be cheaper still.
            choice = self._cheapest([choice, *self._extensions(self.pinned, sorted(in_use))])
        return choice

    def _undisputed(self) -> Choice:
        splits, taken = dict(self.pinned.splits), self.pinned.dims() | self.partial
        for factor, wishes in self.wishes.items():
            if factor is not None and factor not in splits and len(wishes) == 1:
                (dims,) = wishes
                if all(self.claims[dim] == [factor] and dim not in taken for dim in dims):
                    splits[factor] = dims
        return Choice(splits, self.pinned.carries)

    def _extensions(self, base: Choice, dims: list[int]) -> Iterator[Choice]:
        for jobs in itertools.product(*map(self._jobs, dims)):
            carries = dict(base.carries)
            added: dict[Factor, list[int]] = {}
            for dim, job in zip(dims, jobs, strict=True):
                if isinstance(job, Carry):
                    carries[dim] = job
                elif job is not None:
                    added.setdefault(job, []).append(dim)
            for orders in itertools.product(*map(itertools.permutations, added.values())):
                longer = {f: base.splits.get(f, ()) + order for f, order in zip(added, orders, strict=True)}
                choice = Choice({**base.splits, **longer}, carries)
                if self._has_one_reduction(choice):
                    yield choice

    def _jobs(self, dim: int) -> list[Carry | Factor | None]:
        """What a disputed mesh dim could do, with the preferred first. None is to replicate."""
        open_factors = [factor for factor in self.sizes if factor not in self.pinned.splits]
        claimed = [factor for factor in self.claims.get(dim, ()) if factor in open_factors]
        elsewhere = []
        # A dim that is merely partial is not scattered: a residual stream would turn sharded unasked.
        if dim in self.claims and self.signature.relocates:
            others = [factor for factor in open_factors if factor not in claimed and self.sizes[factor] > 1]
            elsewhere = [factor for factor in others if self.sizes[factor] >= self.mesh.shape[dim]]
            elsewhere = elsewhere or sorted(others, key=self.sizes.__getitem__)[-1:]
        carries = self._carries(dim) if not self.pinned.splits or not self.signature.only_moves else []
        return [*carries, *claimed, *elsewhere, None]

    def _carries(self, dim: int) -> list[Carry]:
        signature, found = self.signature, []
        for inputs in signature.linear:
            specs = [spec for index in inputs if (spec := self.specs[index]) is not None]
            reduction = specs[0].attr.reduction if specs else None
            if (
                reduction is not None
                and (signature.only_moves or reduction == signature.reduction)
                and all(spec.attr.partial.get(dim) == reduction and self._keeps_terms(spec) for spec in specs)
            ):
                found.append(Carry(inputs, reduction))
        return found

    def _keeps_terms(self, spec: TensorSpec) -> bool:
        """Terms must not be rounded, nor wrap around at another width, before they are reduced."""
        return all(
            dtype is None
            or dtype == spec.dtype
            or (spec.dtype.kind in "fcV" and np.can_cast(spec.dtype, dtype))
            for dtype in self.dtypes
        )

    def _has_one_reduction(self, choice: Choice) -> bool:
        kinds = {carry.reduction for carry in choice.carries.values()}
        if kinds and any(
            choice.splits.get(f) for reduced in self.signature.reduced_factors() for f in reduced
        ):
            kinds.add(self.signature.reduction)
        return len(kinds) <= 1

    def _cheapest(self, candidates: list[Choice]) -> Choice:
        """By bytes now and still owed; then by bytes now; then by the work of the busiest rank."""
        best, lowest = candidates[0], None
        for choice in candidates if len(candidates) > 1 else ():
            inputs, outputs = layouts(self.signature, self.mesh, choice)
            now = self._moved(inputs)
            if lowest is None or now <= lowest[0]:
                price = (now + self._owed(outputs), now, self._work(choice))
                if lowest is None or price < lowest:
                    best, lowest = choice, price
        return best

    def _moved(self, inputs: list[DistAttr | None]) -> int:
        return sum([reshard_cost(s, attr) for s, attr in zip(self.specs, inputs, strict=True) if s and attr])

    def _owed(self, outputs: list[DistAttr | None]) -> int:
        return sum(
            reshard_cost(TensorSpec(shape, attr, dtype), attr.reduced())
            for shape, attr, dtype in zip(self.signature.shapes, outputs, self.dtypes, strict=True)
            if attr is not None and shape is not None and attr.partial
        )

    def _work(self, choice: Choice) -> int:
        counts = {factor: self.mesh.count(dims) for factor, dims in choice.splits.items()}
        return math.prod([-(-size // counts.get(factor, 1)) for factor, size in self.sizes.items()])


def solve_backward(signature: Signature, mesh: ProcessMesh, outputs: Sequence[TensorSpec | None]) -> Choice:
    """The choice that follows from the outputs' layouts alone. Reduced factors stay whole."""
    reduced = frozenset().union(*signature.reduced_factors())
    given = tuple(axes and tuple(None if f in reduced else f for f in axes) for axes in signature.outputs)
    specs = [spec and spec.with_attr(spec.attr.reduced()) for spec in outputs]
    return solve(Signature(given, (), (), relocates=signature.relocates), mesh, specs, ())


def gradient_signature(signature: Signature, inputs: Sequence[TensorSpec | None]) -> Signature:
    """From the inputs and the outputs' gradients to the inputs' gradients, followed by absent outputs."""
    everything = factors_of(signature.inputs + signature.outputs)
    # Ranks that split a factor which an output ignores all compute that output. Its gradient must count
    # once, so it is made partial there, as the addend of an absent output.
    ignored = [
        everything - reduced - factors_of([axes])
        for axes, reduced in zip(signature.outputs, signature.reduced_factors(), strict=True)
    ]
    gradients = range(len(signature.inputs), len(signature.inputs) + len(signature.outputs))
    return Signature(
        signature.inputs + signature.outputs,
        signature.inputs + (None,) * len(gradients),
        tuple(spec.shape if spec else None for spec in inputs) + (None,) * len(gradients),
        linear=(tuple(gradients),),
        reduced=(
            *(
                ignored[signature.addends[index]]
                if index in signature.addends
                else everything - factors_of([axes])
                for index, axes in enumerate(signature.inputs)
            ),
            *ignored,
        ),
        addends={index: index for index, factors in zip(gradients, ignored, strict=True) if factors},
        relocates=signature.relocates,
    )
