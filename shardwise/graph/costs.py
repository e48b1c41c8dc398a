"""What one rank computes, receives and holds while a program runs. Pure."""

from __future__ import annotations

import math
from collections import Counter
from functools import lru_cache

from shardwise.comm.log import CommEvent
from shardwise.comm.plan import Step, plan_transfer
from shardwise.graph.executor import reusable
from shardwise.graph.program import Node, Program, Value
from shardwise.layout import Shape, TensorSpec
from shardwise.runtime.call import Call

_PRODUCTS = frozenset({"matmul", "einsum", "linear", "fused_linear_param_grad_add"})
_STRIDED_VIEWS = frozenset({"transpose", "slice", "split", "unstack", "spread", "broadcast_to", "diagonal"})
_DENSE_VIEWS = frozenset({"reshape", "unpack", "relabel"})
_ATTENTION = {"attention": (2, 1), "attention_grad": (5, 3), "attention_mask_grad": (2, 3)}
"""How many matrix products the kernel takes, and how many blocks of scores it holds at once."""


@lru_cache(maxsize=16384)
def _local_shape(spec: TensorSpec, rank: int) -> Shape:
    return spec.local_shape(rank) if rank in spec.mesh else (0,) * max(spec.ndim, 1)


def block_bytes(spec: TensorSpec, rank: int) -> int:
    return math.prod(_local_shape(spec, rank)) * spec.dtype.itemsize


@lru_cache(maxsize=16384)
def _steps(call: Call, rank: int) -> tuple[Step, ...]:
    return tuple(step for _, transfer in call.transfers for step in plan_transfer(transfer, rank))


def events(program: Program, rank: int) -> list[CommEvent]:
    """What `comm_log` will record."""
    return [
        CommEvent(step.kind, step.mesh_dims, step.bytes_received, node.call.label, node.source)
        for node in program.nodes
        for step in _steps(node.call, rank)
        if step.kind != "local"
    ]


def flops(program: Program, rank: int) -> int:
    """Two for each term of a product; for other ops, one for each element of the largest block."""
    examples = {node.call: node for node in program.nodes}
    counts = Counter(node.call for node in program.nodes)
    return sum(count * _flops(examples[call], rank) for call, count in counts.items())


def touched_bytes(program: Program, rank: int) -> int:
    """What the kernels read and write, which is what elementwise ops spend their time on."""
    counts = Counter(node.call for node in program.nodes)
    return sum(count * _touched_bytes(call, rank) for call, count in counts.items())


def _touched_bytes(call: Call, rank: int) -> int:
    if _only_moves(call):
        return 0
    specs = (call.ready[0], call.output) if call.op.name == "embedding" else call.ready + call.outputs
    return sum(block_bytes(spec, rank) for spec in specs if spec)


def _only_moves(call: Call) -> bool:
    return call.op.name == "reshard" or call.op.name in _STRIDED_VIEWS or call.op.name in _DENSE_VIEWS


def _flops(node: Node, rank: int) -> int:
    call, name = node.call, node.call.op.name
    if _only_moves(call) or rank not in call.output.mesh:
        return 0
    shapes = [_local_shape(spec, rank) for spec in call.ready if spec]
    if name in _ATTENTION:
        return 2 * _ATTENTION[name][0] * _score_count(call, rank) * shapes[0][3]
    if name in _PRODUCTS:
        lengths: dict[object, int] = {}
        for factors, shape in zip(node.signature().inputs[:2], shapes, strict=False):
            lengths.update(zip(factors or (), shape, strict=True))
        return 2 * math.prod(lengths.values())
    if name.startswith("embedding"):
        return math.prod(_local_shape(call.output, rank) if name == "embedding" else shapes[1])
    return max(map(math.prod, shapes + [_local_shape(value.spec, rank) for value in node.results]))


def _score_count(call: Call, rank: int) -> int:
    queries, keys = call.ready[:2]
    assert queries is not None and keys is not None
    return math.prod(_local_shape(queries, rank)[:3]) * keys.shape[2]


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
    for node, ending in reversed(program.last_uses().items()):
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
        peak = max(peak, held + _scratch_bytes(node.call, rank))
        for value in ending:
            homes[value].users -= 1
            held -= 0 if homes[value].users else homes[value].nbytes
    return peak


def _view_kind(node: Node, rank: int, strided: set[Value]) -> str | None:
    """Whether the results are views of the first operand, and if so whether they are dense."""
    steps, name = _steps(node.call, rank), node.call.op.name
    if any(step.kind != "local" or step.reduction for step in steps):
        return None
    if name in _STRIDED_VIEWS or (node.is_reshard and node.is_implicit):
        return "strided"
    return "dense" if name in _DENSE_VIEWS and node.operands[0] not in strided else None


@lru_cache(maxsize=16384)
def _scratch_bytes(call: Call, rank: int) -> int:
    """What a call holds only while it runs."""
    if call.op.name in _ATTENTION and rank in call.output.mesh:
        return _ATTENTION[call.op.name][1] * _score_count(call, rank) * max(call.output.dtype.itemsize, 4)
    scratch = 0
    for step in _steps(call, rank):
        made = math.prod(step.shape or ()) * step.transfer.source.dtype.itemsize
        ranks = len(step.group)
        if step.kind in ("reduce_scatter", "all_reduce"):
            # The terms of all other ranks arrive together, and one lands in the result.
            scratch += (ranks - 2) * (made if step.kind == "reduce_scatter" else made // ranks)
        elif step.kind != "local" and call.op.name != "reshard":
            scratch += made
        elif step.kind != "local" and not _is_by_rows(step):
            scratch += step.bytes_received
    return scratch


def _is_by_rows(step: Step) -> bool:
    """Whether pieces arrive straight in their places, which they do if only the first axis is cut."""
    return not any(step.transfer.source.attr.dims_mapping[1:])
