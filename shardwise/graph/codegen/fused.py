"""The Call of a group: send the halos, compute the interior while they travel, and then the rest."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import module_for
from shardwise.backend.dtypes import identity
from shardwise.comm import timeline
from shardwise.comm.background import overlapping
from shardwise.comm.execute import Route
from shardwise.comm.overlap import overlaps, started
from shardwise.comm.plan import plan_transfer
from shardwise.comm.world import rank
from shardwise.graph.codegen import cuda, llvm, native
from shardwise.graph.codegen.expressions import plain_index
from shardwise.graph.codegen.group import Group
from shardwise.graph.codegen.halos import Halos
from shardwise.graph.codegen.loops import Arranged, Loop, Output, arranged, memory_order
from shardwise.graph.codegen.printer import accumulator_dtype
from shardwise.graph.codegen.regions import Memory, Region, regions_of
from shardwise.graph.program import Node, Value, internal_op
from shardwise.layout import Box, Shape, box_shape, box_slices
from shardwise.runtime.call import Call

# All regions advance together through slabs of this many points, so that edges find their lines in the cache.
_SLAB_POINTS = 2**15
_EDGE_SHARE = 16
# A smaller interior is computed in less time than another thread takes to wake.
HIDES_HALOS_FROM_POINTS = 2**19

_loop_op = internal_op("loop", print)


class LoopCall(Call):
    """Its operands are the group's, and its outputs the roots'."""

    def __init__(self, group: Group) -> None:
        self.loop_group, self.halos = group, Halos(group)
        self.members = tuple(reversed(group.members))
        specs = tuple(o.spec if type(o) is Value else None for o in group.operands)
        transfers = ((0, self.halos.transfer),) if self.halos.transfer else ()
        super().__init__(_loop_op, {}, specs, specs, transfers, tuple(r.output.spec for r in group.roots))
        own = plain_index(group.frame.shape)
        reads = group.reads(tuple(map(range, group.frame.shape)))
        elsewhere = {value for value, index, _ in reads if index != own}
        stored = [root.output.spec for root, _, reduce in group.bodies() if reduce is None]
        self.donatable = tuple(
            at for at, spec in enumerate(specs) if spec in stored and group.operands[at] not in elsewhere
        )
        self._tensors = sum(spec is not None for spec in specs)
        self._plans: dict[Any, _Plan] = {}

    @cached_property
    def _takes_part(self) -> bool:
        return rank() in self.output.mesh

    @cached_property
    def _exchange(self) -> _HaloExchange | None:
        return _HaloExchange(self.loop_group, self.halos) if self.halos.transfer else None

    def run(self, blocks: list[Any], donated: Sequence[int] = ()) -> Any:
        if not self._takes_part:
            return None if self.has_one_output else [None] * len(self.outputs)
        if self.output.device != "cpu":
            blocks[: self._tensors] = map(buffers.contiguous, blocks[: self._tensors])
        key = (tuple(donated), *[block.strides for block in blocks[: self._tensors]])
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = _Plan(self, key[1:], donated)
        results = [blocks[make] if type(make) is int else make() for make in plan.results]
        words = [*blocks, *results, plan.zeros, plan.zeros]
        stages = plan.stages
        if self._exchange is not None:
            route, packed = self._exchange.route, self._exchange.packed(blocks)
            if plan.hides_halos and overlaps(transfer := self.transfers[0][1]):
                with overlapping():
                    flight = started(transfer, partial(route.run, packed, self.label))
                    self._compute_stages(stages[:1], words)
                    words[-1], stages = flight.finish(), stages[1:]
            else:
                words[-1] = route.run(packed, self.label)
        self._compute_stages(stages, words)
        for at, finish in plan.finishes:
            results[at] = finish(results[at])
        return results[0] if self.has_one_output else results

    def _compute_stages(self, stages: list[Any], words: list[Any]) -> None:
        for compute in stages:
            if timeline.recordings:
                timeline.timed(partial(compute, words), self.label, None)
            else:
                compute(words)


class _HaloExchange:
    def __init__(self, group: Group, halos: Halos) -> None:
        assert halos.transfer is not None
        self.route = Route(plan_transfer(halos.transfer, rank()))
        pieces, length = halos.pieces(rank(), sent=True)
        self._new_buffer = buffers.allocator((length,), np.dtype(np.uint8), group.frame.device)
        self._copies = []
        for operand, box, offset in pieces:
            spec = group.operands[operand].spec
            pairs = zip(box, spec.box(rank()), strict=True)
            taken = box_slices(
                tuple(range(r.start - own.start, r.stop - own.start, r.step) for r, own in pairs)
            )
            place = slice(offset, offset + math.prod(box_shape(box)) * spec.dtype.itemsize)
            self._copies.append((operand, taken, place, spec.dtype, box_shape(box)))

    def packed(self, blocks: list[Any]) -> Any:
        buffer = self._new_buffer()
        for operand, taken, place, dtype, shape in self._copies:
            buffer[place].view(dtype).reshape(shape)[...] = blocks[operand][taken]
        return buffer


class _Result(NamedTuple):
    memory: Memory
    dtype: np.dtype
    reduction: str | None


class _Plan:
    """This rank's loops, for inputs with these strides.

    A call's arrays are its operands, its results, a zero, and the halos that it received.
    """

    def __init__(self, call: LoopCall, strides: Sequence[Shape], donated: Sequence[int]) -> None:
        self._group = group = call.loop_group
        self._box, self._device = group.frame.box(rank()), group.frame.device
        zeros = len(group.operands) + len(group.roots)
        self.zeros = module_for(self._device).zeros(8, np.uint8)
        inputs = {
            value: [Memory(at, value.spec.box(rank()), 0, own)]
            for at, (value, own) in enumerate(zip(group.operands, strides, strict=False))
        }
        for operand, box, offset in call.halos.pieces(rank(), sent=False)[0]:
            value = group.operands[operand]
            inputs[value].append(Memory(zeros + 1, box, offset, _strides(box_shape(box), value.spec.dtype)))
        regions = regions_of(group, self._box, inputs, zeros)

        self.results: list[Any] = []
        """For each, the operand whose memory it takes, or a function that makes it."""
        self.finishes: list[tuple[int, Callable[[Any], Any]]] = []
        axes = list(range(group.frame.ndim))
        self._order = memory_order(regions) if regions and self._device == "cpu" else axes
        spare = [at for at in donated if self._order == axes]
        kept = math.prod(len(self._box[axis]) for axis in axes if axis not in (group.reduced or ()))
        self._shares = 1 if self._device == "cpu" else cuda.shares(kept, _points(self._box) // max(kept, 1))
        results = [self._result(root, r.kind if r else None, spare) for root, _, r in group.bodies()]

        needs_halos = [any(access.array > zeros for access in region.accesses) for region in regions]
        loops = [(region, self._arranged(region, results)) for region in regions]
        stages = [
            [loop for loop, late in zip(loops, needs_halos, strict=True) if late == when] for when in (0, 1)
        ]
        self.hides_halos = sum(_points(region.box) for region, _ in stages[0]) >= HIDES_HALOS_FROM_POINTS
        if self._device == "cpu":
            self.stages = [_on_host(stage, group, self._order[:1]) for stage in stages if stage]
        else:
            self.stages = [cuda.launcher([loop for _, loop in stage], self._shares, kept) for stage in stages]

    def _result(self, root: Node, reduction: str | None, spare: list[int]) -> _Result:
        group, spec, at = self._group, root.output.spec, len(self.results)
        dtype = accumulator_dtype(reduction, spec.dtype)
        reduced = (group.reduced or ()) if reduction else ()
        shape = tuple(1 if axis in reduced else len(part) for axis, part in enumerate(self._box))
        stored = tuple(shape[axis] for axis in self._order)
        back = [self._order.index(axis) for axis in range(len(shape))]
        is_permuted = back != sorted(back)
        if reduction:
            own, neutral = spec.local_shape(rank()), identity(reduction, dtype)
            fresh = buffers.allocator((self._shares, *stored), dtype, self._device)

            def totals() -> Any:
                block = fresh()
                block.fill(neutral)
                return block

            def finish(block: Any) -> Any:
                block = getattr(block, reduction)(axis=0, keepdims=True) if self._shares > 1 else block
                block = block.reshape(stored).transpose(back) if is_permuted else block
                return block.reshape(own).astype(spec.dtype, copy=False)

            self.results.append(totals)
            self.finishes.append((at, finish))
        elif (donor := next((i for i in spare if group.operands[i].spec is spec), None)) is not None:
            spare.remove(donor)
            self.results.append(donor)
        else:
            self.results.append(buffers.allocator(stored, dtype, self._device))
            if is_permuted:
                self.finishes.append((at, lambda block: block.transpose(back)))
        strides = tuple(_strides(stored, dtype)[place] for place in back)
        box = tuple(range(1) if axis in reduced else part for axis, part in enumerate(self._box))
        return _Result(Memory(len(group.operands) + at, box, 0, strides), dtype, reduction)

    def _arranged(self, region: Region, results: list[_Result]) -> Arranged:
        outputs, frame = [], self._group.frame
        for term, (memory, dtype, reduction) in zip(region.results, results, strict=True):
            reduced = (self._group.reduced or ()) if reduction else ()
            index = plain_index(tuple(1 if axis in reduced else n for axis, n in enumerate(frame.shape)))
            outputs.append(Output(term, region.access(memory, index, dtype), reduction))
        is_edge = _points(region.box) * _EDGE_SHARE < _points(self._box)
        return arranged(region, outputs, self._order, is_edge, self._device == "cpu")


def _points(box: Box) -> int:
    return math.prod(box_shape(box))


def _strides(shape: Shape, dtype: np.dtype) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))


@cache
def _address(loop: Loop) -> int:
    return native.address_of(llvm.printed(loop))


def _on_host(stage: list[tuple[Region, Arranged]], group: Group, outermost: list[int]) -> Any:
    rows: list[tuple[int, list[int]]] = []
    box = group.frame.box(rank())
    for region, (loop, lengths, accesses, places) in stage:
        # Where the outermost axis is a loop, or part of one, that loop is cut into slabs.
        variable, factor = places.get(outermost[0], (None, 1)) if outermost else (None, 1)
        slabs = [(0, 0, 0)]
        if variable is not None and variable in loop.order:
            own, whole = region.box[outermost[0]], box[outermost[0]]
            step = -(-_SLAB_POINTS * len(whole) // _points(box))
            step += -step % loop.width if variable == loop.vector and len(stage) == 1 else 0
            starts = [own.start, *range(own.start + step - own.start % step, own.stop, step)]
            slabs = [
                (a, (a - own.start) * factor, (b - a) * factor) for a, b in pairwise([*starts, own.stop])
            ]
        for start, skipped, length in slabs:
            words = [length if at == variable and length else n for at, n in enumerate(lengths)]
            for array, offset, strides, _ in accesses:
                words += (
                    array,
                    offset + (skipped and skipped * strides.get(variable or 0, 0)),
                    *strides.values(),
                )
            rows.append((start, [len(words) + 2, _address(loop), *words]))
    rows.sort(key=lambda row: row[0])
    table = np.array([*(word for _, words in rows for word in words), 0], np.int64).tobytes()

    numbers = {t.detail: t.dtype for _, own in stage for t in own.loop.terms if t.name == "number"}
    tensors = sum(type(operand) is Value for operand in group.operands)
    given = len(group.operands)
    kinds = [numbers.get(at, np.dtype(np.float64)) for at in range(tensors, given)]
    codes = "".join("d" if kind.kind == "f" else "Q" if kind.kind == "u" else "q" for kind in kinds)
    pack = struct.Struct(f"{tensors}Q{codes}{len(group.roots) + 2}Q").pack
    run = native.driver()
    if set(codes) <= {"d"}:
        return lambda w: run(table, pack(*map(id, w[:tensors]), *w[tensors:given], *map(id, w[given:])))

    def compute(words: list[Any]) -> None:
        scalars = [n if code == "d" else int(n) for n, code in zip(words[tensors:given], codes, strict=True)]
        run(table, pack(*map(id, words[:tensors]), *scalars, *map(id, words[given:])))

    return compute
