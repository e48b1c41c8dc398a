"""Whether an op's rule is sound, found by playing every rank in one process. Needs no MPI."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from shardwise.backend.dtypes import REDUCERS, identity, is_inexact
from shardwise.comm.plan import Transfer
from shardwise.comm.tiling import shared_regions, tiling
from shardwise.errors import ArgumentError, DTypeError, LayoutError
from shardwise.layout import DistAttr, ProcessMesh, TensorSpec, box_slices
from shardwise.rules import Signature
from shardwise.rules.signature import factors_of
from shardwise.rules.solver import Carry, Choice, layouts
from shardwise.runtime.call import Site
from shardwise.runtime.op import OPS, Op
from shardwise.runtime.operands import SCALAR_TYPES
from shardwise.runtime.tensor import DistTensor


@dataclass(frozen=True)
class CheckReport:
    """What `check_op` found for a sound rule."""

    cases: int
    """How many layouts were simulated."""
    missed: tuple[str, ...]
    """What the rule forbids although it was right on these arrays: traffic that could be saved."""


def check_op(op: Op | str, *arrays: Any, **attrs: Any) -> CheckReport:
    """Run the kernel on the blocks of every layout that the rule allows, and compare with one whole run.

    `arrays` are small plain operands, and `attrs` the op's options. Raises LayoutError, naming a layout that
    gives another answer, if the rule is not sound.
    """
    found = OPS.get(op) if isinstance(op, str) else op
    if not isinstance(found, Op):
        raise DTypeError(f"check_op takes what sw.define_op returned, or an op's name, not {op!r}")
    if any(isinstance(array, DistTensor) for array in arrays):
        raise DTypeError("check_op takes plain arrays; it makes the layouts itself")
    simulation = _Simulation(found, arrays, attrs)
    cases = 0
    for mesh, choice in simulation.choices(simulation.signature):
        cases += 1
        if fault := simulation.fault(simulation.signature, mesh, choice):
            raise LayoutError(f"the rule of {found.name} is not sound: {fault}")
    missed = [hint for hint, looser in _loosened(simulation.signature) if simulation.bears_out(looser)]
    return CheckReport(cases, tuple(missed))


class _Simulation:
    def __init__(self, op: Op, arrays: Sequence[Any], attrs: dict[str, Any]) -> None:
        self.op, self.attrs = op, attrs
        self.values = [value if type(value) in SCALAR_TYPES else np.array(value) for value in arrays]
        self.arrays = {index: v for index, v in enumerate(self.values) if isinstance(v, np.ndarray)}
        if not self.arrays:
            raise ArgumentError(
                f"check_op needs example arrays, as in sw.check_op({op.name}, np.ones((5, 3)))"
            )
        alone = ProcessMesh([0])
        specs = list(self.values)
        for index, array in self.arrays.items():
            specs[index] = TensorSpec(array.shape, DistAttr.replicated(alone, array.ndim), array.dtype)
        self.call = op.make_call(specs, None, attrs)
        self.signature = op.rule.signature([None if s is None else s.shape for s in self.call.inputs], attrs)
        try:
            self.expected = self._run(self.signature, alone, Choice())
        except _Mismatch as mismatch:
            raise LayoutError(f"the rule of {op.name} is not sound: on whole arrays, {mismatch}") from None

    def choices(self, signature: Signature) -> Iterator[tuple[ProcessMesh, Choice]]:
        """Each job for one mesh dim, on enough ranks to leave some empty too; then each pair of jobs."""
        jobs: list[Any] = sorted(factors_of(signature.inputs), key=str)
        for inputs in signature.linear:
            if all(index in self.arrays for index in inputs):
                passing = REDUCERS if signature.only_moves else [signature.reduction]
                jobs += [Carry(inputs, kind) for kind in passing]
        longest = max(max(array.shape, default=1) for array in self.arrays.values())
        plans: list[tuple[Any, Any]] = [
            ((size,), (job,)) for job in jobs for size in sorted({2, 3, min(longest, 64) + 1})
        ]
        plans += [((2, 2), pair) for pair in itertools.combinations_with_replacement(jobs, 2)]
        for shape, chosen in plans:
            carries = {dim: job for dim, job in enumerate(chosen) if isinstance(job, Carry)}
            splits = {
                job: tuple(dim for dim, other in enumerate(chosen) if other == job)
                for job in chosen
                if not isinstance(job, Carry)
            }
            kinds = {carry.reduction for carry in carries.values()}
            if any(set(splits) & reduced for reduced in signature.reduced_factors()):
                kinds.add(signature.reduction)
            if len(kinds) <= 1 and all(map(self._keeps_terms, carries.values())):
                yield ProcessMesh(np.arange(np.prod(shape)).reshape(shape)), Choice(splits, carries)

    def _keeps_terms(self, carry: Carry) -> bool:
        """The solver never carries terms into another dtype, but for a wider float."""
        pairs = itertools.product(
            [self.arrays[i].dtype for i in carry.inputs], filter(None, self.call.outputs)
        )
        return all(t == out.dtype or (is_inexact(t) and np.can_cast(t, out.dtype)) for t, out in pairs)

    def bears_out(self, looser: Signature) -> bool:
        known = list(self.choices(self.signature))
        new = [case for case in self.choices(looser) if case not in known]
        return bool(new) and not any(self.fault(looser, mesh, choice) for mesh, choice in new)

    def fault(self, signature: Signature, mesh: ProcessMesh, choice: Choice) -> str | None:
        try:
            with np.errstate(all="ignore"):
                results = self._run(signature, mesh, choice)
            for index, (result, expected) in enumerate(zip(results, self.expected, strict=True)):
                if expected is not None and not _close(result, expected, self.arrays.values()):
                    raise _Mismatch(f"output {index} is\n{result}\nbut on whole arrays it is\n{expected}")
        except _Mismatch as mismatch:
            jobs = [f"axis {factor!r} is split" for factor in choice.splits]
            jobs += [f"inputs {carry.inputs} stay partial" for carry in choice.carries.values()]
            given = "; ".join(str(attr) for attr in layouts(signature, mesh, choice)[0])
            fix = (
                "take the inputs out of `linear`"
                if choice.carries
                else "name the axis in `whole`, or mend the kernel"
            )
            case = f"{' and '.join(jobs)} on a mesh of shape {mesh.shape} ({given})"
            return f"when {case}, {mismatch}\nTo fix it, {fix}."
        return None

    def _run(self, signature: Signature, mesh: ProcessMesh, choice: Choice) -> list[Any]:
        wanted, results = layouts(signature, mesh, choice)
        inputs, outputs = (
            tuple(spec and attr and spec.with_attr(attr) for spec, attr in zip(specs, attrs, strict=True))
            for specs, attrs in ((self.call.inputs, wanted), (self.call.outputs, results))
        )
        windows = self.op.exchange(inputs, outputs, **self.attrs) if self.op.exchange else {}
        if any(window.source.shape != self.arrays[index].shape for index, window in windows.items()):
            raise ArgumentError(f"check_op cannot simulate {self.op.name}, whose exchange reshapes an input")
        terms = {index: _terms(array, inputs[index].attr, index) for index, array in self.arrays.items()}  # type: ignore[union-attr]
        blocks = []
        for rank in mesh.ranks:
            boxes = [tuple(spec and spec.box(rank) for spec in specs) for specs in (inputs, outputs)]
            operands = list(self.values)
            for index in self.arrays:
                term = terms[index][mesh.index(rank, inputs[index].attr.partial)]  # type: ignore[union-attr]
                operands[index] = _fetched(term, boxes[0][index], windows.get(index), rank)
                operands[index].flags.writeable = index in self.op.overwrites
            site = {"site": Site(rank, inputs, outputs, *boxes)} if self.op.takes_site else {}
            try:
                result = self.op.kernel(*operands, **self.attrs, **site)
            except Exception as error:
                shapes = [np.shape(operand) for operand in operands]
                raise _Mismatch(f"the kernel raises {error!r} for blocks of shapes {shapes}") from error
            blocks.append([result] if len(outputs) == 1 else result)
        return [
            spec and _assembled(spec, [parts[index] for parts in blocks])
            for index, spec in enumerate(outputs)
        ]


class _Mismatch(Exception):
    pass


def _fetched(whole: Any, held: Any, window: Transfer | None, rank: int) -> np.ndarray:
    """The block that a kernel gets on `rank`."""
    box = tiling(whole.shape, window.target, window.wanted).box(rank) if window else held
    block = whole[(*box_slices(box), ...)].copy()
    if window is None or window.halo is None:
        return block
    return np.delete(block, shared_regions(held, box)[1][window.halo], window.halo)


def _terms(array: np.ndarray, layout: DistAttr, seed: int) -> list[np.ndarray]:
    """Arrays that reduce to `array`, one for each index over the layout's partial dims."""
    count, rng = layout.mesh.count(layout.partial), np.random.default_rng(seed)
    if layout.reduction is None:
        return [array]
    if layout.reduction == "sum" and array.dtype != bool:
        others = [rng.integers(-3, 4, array.shape).astype(array.dtype) for _ in range(count - 1)]
        return [np.asarray(reduce(np.subtract, others, array)), *others]
    owner, neutral = (
        rng.integers(count, size=array.shape),
        array.dtype.type(identity(layout.reduction, array.dtype)),
    )
    return [np.where(owner == index, array, neutral) for index in range(count)]


def _assembled(spec: TensorSpec, blocks: list[Any]) -> np.ndarray:
    layout, mesh = spec.attr, spec.mesh
    terms: Any = np.zeros((mesh.count(layout.partial), *spec.shape), spec.dtype)
    filled = set()
    for rank, block in zip(mesh.ranks, map(np.asarray, blocks), strict=True):
        if (block.shape, block.dtype) != (spec.local_shape(rank), spec.dtype):
            raise _Mismatch(
                f"the kernel returns {block.dtype}{list(block.shape)} where its `dtype` and signature "
                f"declare {spec.dtype}{list(spec.local_shape(rank))}"
            )
        place = (mesh.index(rank, layout.partial), spec.box(rank))
        region = terms[(place[0], *box_slices(place[1]), ...)]
        if place in filled and region.tobytes() != block.tobytes():
            raise _Mismatch("ranks that should hold replicas of an output get different values")
        region[...] = block
        filled.add(place)
    return reduce(REDUCERS[layout.reduction or "sum"], terms)


def _close(result: np.ndarray, expected: np.ndarray, inputs: Iterable[np.ndarray]) -> bool:
    if not is_inexact(expected.dtype):
        return np.array_equal(result, expected)
    narrowest = min(array.real.itemsize for array in (expected, *inputs) if is_inexact(array.dtype))
    tolerance = {2: 5e-2, 4: 1e-4}.get(narrowest, 1e-9)
    result, expected = result.astype(complex), expected.astype(complex)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
    return np.allclose(result, expected, tolerance, tolerance * scale, equal_nan=True)


def _loosened(signature: Signature) -> Iterator[tuple[str, Signature]]:
    """Signatures that allow one thing more."""
    present = [index for index, axes in enumerate(signature.inputs) if axes is not None]
    if not signature.addends:
        for inputs in dict.fromkeys([*((index,) for index in present), tuple(present)]):
            if inputs not in signature.linear:
                yield (
                    f"it is linear in inputs {inputs}",
                    replace(signature, linear=(*signature.linear, inputs)),
                )
    for back in range(1, len(signature.inputs[0] or ()) + 1):

        def freed(axes: Any, back: int = back) -> Any:
            if axes is None or len(axes) < back or axes[-back] is not None:
                return axes
            return tuple("freed" if axis == len(axes) - back else factor for axis, factor in enumerate(axes))

        if freed(signature.inputs[0]) != signature.inputs[0]:
            taken, given = tuple(map(freed, signature.inputs)), tuple(map(freed, signature.outputs))
            yield f"axis {-back} need not stay whole", replace(signature, inputs=taken, outputs=given)
