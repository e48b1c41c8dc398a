"""What one rank computes, receives and holds while a program runs. Pure."""

from __future__ import annotations

import math
from collections import Counter, deque
from functools import lru_cache

from shardwise.backend.dtypes import working_dtype
from shardwise.comm.bundles import packs
from shardwise.comm.log import CommEvent, Estimate
from shardwise.comm.plan import Step, plan_transfer
from shardwise.comm.routing import Router, is_ragged
from shardwise.graph.executor import reusable
from shardwise.graph.program import Node, Program, Value
from shardwise.layout import Shape, TensorSpec
from shardwise.runtime.call import Call
from shardwise.runtime.cost import Free, Specs


@lru_cache(maxsize=16384)
def _local_shape(spec: TensorSpec, rank: int) -> Shape:
    return spec.local_shape(rank) if rank in spec.mesh else (0,) * max(spec.ndim, 1)


def _local_shapes(specs: Specs, rank: int) -> list[Shape]:
    return [_local_shape(spec, rank) for spec in specs if spec]


def block_bytes(spec: TensorSpec, rank: int) -> int:
    return math.prod(_local_shape(spec, rank)) * spec.dtype.itemsize


@lru_cache(maxsize=16384)
def steps(call: Call, rank: int) -> tuple[Step, ...]:
    planned = tuple(step for _, transfer in call.transfers for step in plan_transfer(transfer, rank))
    routing = call.routing
    if routing is None or not routing.peers or rank not in routing.group_mesh:
        return planned
    router = Router(routing.group_mesh, routing.dims, rank, call.label, call.label)
    return planned + tuple(router.step(round(each * routing.peers)) for each in routing.expected)


def events(program: Program, rank: int) -> list[CommEvent]:
    """What `comm_log` will record."""
    return [
        (Estimate if is_ragged(step) else CommEvent)(
            step.kind, step.mesh_dims, step.bytes_received, node.call.label, node.context.source
        )
        for node in program.nodes
        for step in steps(node.call, rank)
        if step.kind != "local"
    ]


def flops(program: Program, rank: int) -> int:
    examples = {node.call: node for node in program.nodes}
    counts = Counter(node.call for node in program.nodes)
    return sum(count * node_flops(examples[call], rank) for call, count in counts.items())


def touched_bytes(call: Call, rank: int) -> int:
    """What the kernel reads and writes, which is what elementwise ops spend their time on."""
    return sum(block_bytes(spec, rank) for spec in call.op.cost.touched(call.ready, call.outputs) if spec)


def node_flops(node: Node, rank: int) -> int:
    call = node.call
    if rank not in call.output.mesh:
        return 0
    if call.members:
        return sum(node_flops(member, rank) for member in call.members)
    inputs, outputs = _local_shapes(call.ready, rank), _local_shapes(call.outputs, rank)
    return call.op.cost.flops(inputs, outputs, node.signature())


class _Buffer:
    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.users = nbytes, 0


def peak_bytes(program: Program, rank: int, replaced: dict[Value, TensorSpec]) -> int:
    """The most that the rank's blocks take at once, the inputs' included.

    The caller keeps all inputs but those in `replaced`, which are counted in the layouts they settle in.
    """
    homes = {value: _Buffer(block_bytes(replaced.get(value, value.spec), rank)) for value in program.inputs}
    for value, buffer in homes.items():
        buffer.users = 1 + (value not in replaced)
    strided: set[Value] = set()
    held = peak = sum(buffer.nbytes for buffer in homes.values())
    in_flight: deque[tuple[int, int, int]] = deque()
    for at, (node, ending) in enumerate(reversed(program.last_uses().items())):
        while in_flight and in_flight[0][0] < at:
            held -= in_flight.popleft()[1]
        before = held
        spare = [node.operands[index] for index in reusable(node, ending)]
        spare = [value for value in spare if homes[value].users == 1 and value not in strided]
        view = _view_kind(node, rank, strided)
        for value in node.results:
            nbytes = block_bytes(value.spec, rank)
            if view is not None:
                homes[value] = homes[node.operands[0]]
                strided.update([value] * (view == "strided"))
            elif donor := next((old for old in spare if homes[old].nbytes == nbytes), None):
                homes[value] = homes[donor]
                spare.remove(donor)
            else:
                homes[value] = _Buffer(nbytes)
                held += nbytes
            homes[value].users += 1
        made, scratch = held - before, _scratch_bytes(node.call, rank)
        peak = max(peak, held + scratch + max((running for *_, running in in_flight), default=0))
        for value in ending:
            homes[value].users -= 1
            held -= 0 if homes[value].users else homes[value].nbytes
        if node.beside:
            # A transfer holds its operands until it has run, and then its results. One runs at a time.
            freed = before + made - held
            in_flight.append((at + node.beside, max(freed - made, 0), min(freed, made) + scratch))
            held += in_flight[-1][1]
    return peak


def _view_kind(node: Node, rank: int, strided: set[Value]) -> str | None:
    """Whether the results are views of the first operand, and if so whether they are dense."""
    view = node.call.op.cost.view
    if any(step.kind != "local" or step.reduction for step in steps(node.call, rank)):
        return None
    return None if view == "dense" and node.operands[0] in strided else view


@lru_cache(maxsize=16384)
def _scratch_bytes(call: Call, rank: int) -> int:
    """What a call holds only while it runs."""
    scratch = 0
    if rank in call.output.mesh:
        elements = call.op.cost.scratch_elements(_local_shapes(call.ready, rank), call.ready, call.attrs)
        scratch = elements * working_dtype(call.output.dtype).itemsize
    for step in steps(call, rank):
        made = math.prod(step.shape or ()) * step.transfer.source.dtype.itemsize
        ranks = len(step.group)
        if step.members and packs(step):
            scratch += made * (ranks if step.kind == "reduce_scatter" else 1)
        if step.kind in ("reduce_scatter", "all_reduce"):
            # The terms of all other ranks arrive together, and one lands in the result.
            scratch += (ranks - 2) * (made if step.kind == "reduce_scatter" else made // ranks)
        elif step.kind != "local" and not isinstance(call.op.cost, Free):
            scratch += made
        elif step.kind != "local" and not _is_by_rows(step):
            scratch += step.bytes_received
    return scratch


def _is_by_rows(step: Step) -> bool:
    """Whether pieces arrive straight in their places, which they do if only the first axis is cut."""
    return not any(step.transfer.source.attr.dims_mapping[1:])
