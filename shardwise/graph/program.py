"""A traced program: a straight line of ops on values whose specs are all known."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from shardwise.comm.plan import Transfer, plan_transfer
from shardwise.errors import UsageError
from shardwise.layout import DistAttr, TensorSpec
from shardwise.ops.linalg.matmul import fused_op
from shardwise.rules import Signature
from shardwise.runtime.call import Call
from shardwise.runtime.cost import ELEMENTWISE, STRIDED_VIEW, Cost
from shardwise.runtime.moves import reshard_op
from shardwise.runtime.op import OPS, Op

NO_DATA = (
    "this tensor has a shape but no data, because it was made under sw.shapes_only() or by a function "
    "that was traced and never run; it can be passed to sw.explain, sw.complete and sw.auto_shard"
)


class Value:
    """A tensor in a program. While a function is traced, it is the tensor's block."""

    __slots__ = ("is_parameter", "spec")

    def __init__(self, spec: TensorSpec, is_parameter: bool = False) -> None:
        self.spec = spec
        self.is_parameter = is_parameter

    @property
    def stored(self) -> TensorSpec:
        """The spec, without the layout that a fully sharded parameter is gathered to."""
        return self.spec.with_attr(self.spec.attr)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("__") else UsageError(NO_DATA)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise UsageError(NO_DATA)

    __getitem__ = __array__


@dataclass(eq=False)
class Node:
    """One op. An operand is a Value, a scalar or None; an absent output is None."""

    call: Call
    operands: tuple[Any, ...]
    attrs: dict[str, Any]
    outputs: tuple[Any, ...]
    source: str
    is_recomputed: bool = False
    """Whether the op runs twice on purpose, so that its result need not be kept in between."""

    @property
    def name(self) -> str:
        """The op's public name. A weight gradient that is added to nothing is just a product."""
        if self.call.op is fused_op and self.operands[2] is None and not self.attrs["has_bias"]:
            return "matmul"
        return self.call.op.name

    @property
    def inputs(self) -> list[Value]:
        return [operand for operand in self.operands if type(operand) is Value]

    @property
    def results(self) -> list[Value]:
        return [output for output in self.outputs if output is not None]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def is_reshard(self) -> bool:
        return self.call.op.name == "reshard"

    def signature(self) -> Signature:
        shapes = [None if spec is None else spec.shape for spec in self.call.inputs]
        return self.call.op.rule.signature(shapes, self.attrs)


@dataclass(eq=False)
class Program:
    """`inputs` and `outputs` include what the function reads and leaves behind besides its arguments."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    names: dict[Value, str] = field(default_factory=dict)

    @property
    def op_counts(self) -> Counter[str]:
        """How often each op runs, by its public name."""
        return Counter(node.name for node in self.nodes)

    def with_nodes(self, nodes: list[Node], renamed: dict[Value, Value] | None = None) -> Program:
        outputs = [(renamed or {}).get(value, value) for value in self.outputs]
        return replace(self, nodes=nodes, outputs=outputs)

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.results}

    def readers(self) -> defaultdict[Value, list[Node | None]]:
        """An entry for each use of a value. None stands for the caller."""
        readers: defaultdict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                readers[value].append(node)
        for value in self.outputs:
            readers[value].append(None)
        return readers

    def last_uses(self) -> dict[Node, list[Value]]:
        """The values that are of no more use after each node."""
        needed, ending = set(self.outputs), {}
        for node in reversed(self.nodes):
            ending[node] = [v for v in dict.fromkeys(node.inputs + node.results) if v not in needed]
            needed.update(ending[node])
        return ending

    def __str__(self) -> str:
        values = [*self.inputs, *(value for node in self.nodes for value in node.results)]
        labels = {value: f"%{number}" for number, value in enumerate(values)}

        def listed(operands: Sequence[Any]) -> list[str]:
            return [labels[operand] if type(operand) is Value else str(operand) for operand in operands]

        lines = [f"{labels[v]} = {self.names.get(v, 'input')} : {v.spec}" for v in self.inputs]
        for node in self.nodes:
            moves = [text for _, transfer in node.call.transfers for text in _described(transfer)]
            arguments = ", ".join(listed([o for o in node.operands if o is not None]) + _options(node))
            lines.append(
                f"{', '.join(listed(node.results))} = {node.name}({arguments})"
                f" : {', '.join(str(value.spec) for value in node.results)}"
                f"  # {'; '.join([node.source, *moves])}"
            )
        return "\n".join([*lines, f"return {', '.join(listed(self.outputs))}"])

    def __repr__(self) -> str:
        return f"<program of {len(self.nodes)} ops>"


def _options(node: Node) -> list[str]:
    if node.name != node.call.op.name:
        return ["trans_x=True"]
    shown = {name: value for name, value in node.attrs.items() if name not in ("cause", "specs")}
    return [f"{name}={value}" for name, value in shown.items()]


def _described(transfer: Transfer) -> list[str]:
    return [
        f"{step.kind} over {','.join(step.mesh_dims)}, {step.bytes_received:,} bytes"
        for step in plan_transfer(transfer, transfer.target.mesh.ranks[0])
        if step.kind != "local"
    ]


def internal_op(name: str, kernel: Callable[..., Any], cost: Cost = ELEMENTWISE) -> Op:
    """An op that only passes emit, with the specs already worked out. It has no entry in the registry."""
    op = copy.copy(reshard_op)
    op.name, op.kernel, op.cost = name, kernel, cost
    return op


# An operand on its way into an op may stay a view of a larger block; the result of `reshard` may not.
_operand_reshard = internal_op("reshard", lambda block, cause: block, STRIDED_VIEW)


def local_node(
    op: Op, operands: Sequence[Value], specs: Sequence[TensorSpec], source: str, **attrs: Any
) -> Node:
    given = tuple(operand.spec for operand in operands)
    call = Call(op, op.name, given, given, (), tuple(specs))
    return Node(call, tuple(operands), attrs, tuple(map(Value, specs)), source)


def reshard_node(value: Value, given: TensorSpec, layout: DistAttr, cause: str, source: str) -> Node:
    call = _reshard_call(given, layout, cause)
    return Node(call, (value,), {"cause": cause}, (Value(call.output),), source)


@lru_cache(maxsize=4096)
def _reshard_call(given: TensorSpec, layout: DistAttr, cause: str) -> Call:
    result = given.with_attr(layout)
    transfers = () if layout is given.attr else ((0, Transfer(given.with_attr(given.attr), layout)),)
    return Call(_operand_reshard, cause, (given,), (result,), transfers, (result,))


def expand(call: Call, operands: Sequence[Any], attrs: dict[str, Any], source: str) -> list[Node]:
    """The nodes of a call: a reshard for each operand that moves, so that passes see it, and then the op."""
    nodes, operands = [], list(operands)
    if call.transfers and call.op.name != "reshard" and not call.op.exchange:
        for index, transfer in call.transfers:
            given = call.inputs[index]
            assert given is not None
            nodes.append(reshard_node(operands[index], given, transfer.target, call.label, source))
            operands[index] = nodes[-1].output
        call = _without_transfers(call)
    outputs = tuple([spec and Value(spec) for spec in call.outputs])
    return [*nodes, Node(call, tuple(operands), attrs, outputs, source)]


def op_nodes(name: str, operands: Sequence[Value], source: str, **attrs: Any) -> list[Node]:
    """The nodes that calling the op `name` would have left in a trace."""
    call = OPS[name].make_call([operand.stored for operand in operands], None, attrs)
    return expand(call, operands, attrs, source)


@lru_cache(maxsize=4096)
def _without_transfers(call: Call) -> Call:
    return Call(call.op, call.label, call.ready, call.ready, (), call.outputs)
