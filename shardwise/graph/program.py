"""A recorded program: a straight line of ops on values whose specs are all known."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardwise.comm.plan import Transfer, plan_transfer
from shardwise.layout import DistAttr, TensorSpec
from shardwise.ops.linalg.matmul import fused_op
from shardwise.rules import Signature
from shardwise.runtime.call import Call
from shardwise.runtime.cost import ELEMENTWISE, STRIDED_VIEW, Cost
from shardwise.runtime.dispatch import reshard_op
from shardwise.runtime.op import Op


class Value:
    """A tensor in a program."""

    __slots__ = ("is_parameter", "spec")

    def __init__(self, spec: TensorSpec, is_parameter: bool = False) -> None:
        self.spec = spec
        self.is_parameter = is_parameter

    @property
    def stored(self) -> TensorSpec:
        """The spec, without the layout that a fully sharded parameter is gathered to."""
        return self.spec.with_attr(self.spec.attr)


class Number:
    """A scalar operand. Its value is an input of each run."""

    __slots__ = ("dtype", "promotes_as")

    def __init__(self, kind: type) -> None:
        self.dtype = np.dtype(kind)
        self.promotes_as = kind if kind in (int, float, complex) else self.dtype


class Context(NamedTuple):
    """Where and how an op was called."""

    source: str
    position: int = 0
    """Among the ops that were recorded."""
    errors: tuple[tuple[str, str], ...] | None = None
    """What `np.geterr` gave."""
    is_recomputed: bool = False
    """Whether the op runs twice on purpose, so that its result need not be kept in between."""


@dataclass(eq=False)
class Node:
    """One op. An operand is a Value, a Number or None; an absent output is None."""

    call: Call
    operands: tuple[Any, ...]
    outputs: tuple[Any, ...]
    context: Context
    beside: int = 0
    """How many of the next nodes may run while its transfer is in flight."""

    @property
    def attrs(self) -> dict[str, Any]:
        return self.call.attrs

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

    @property
    def structure(self) -> tuple[str, ...]:
        """The ops of a loop. Loops that differ in it are compiled apart."""
        return tuple(member.name for member in self.call.members)

    def reading(self, renamed: dict[Value, Value]) -> Node:
        if not any(operand in renamed for operand in self.operands):
            return self
        operands = tuple([renamed.get(operand, operand) for operand in self.operands])
        return Node(self.call, operands, self.outputs, self.context, self.beside)

    def signature(self) -> Signature:
        shapes = [None if spec is None else spec.shape for spec in self.call.inputs]
        return self.call.op.rule.signature(shapes, self.attrs)


@dataclass(eq=False)
class Program:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    is_agreed: bool = False
    """Whether the ranks have made sure that they all run this very program."""
    may_fuse: bool = True

    @property
    def op_counts(self) -> Counter[str]:
        """How often each op runs, by its public name."""
        return Counter(op.name for node in self.nodes for op in node.call.members or [node])

    def with_nodes(self, nodes: list[Node], renamed: dict[Value, Value] | None = None) -> Program:
        outputs = [(renamed or {}).get(value, value) for value in self.outputs]
        return replace(self, nodes=nodes, outputs=outputs)

    def with_values(self, renamed: dict[Value, Value]) -> Program:
        """Reading other values in the place of some."""
        return self.with_nodes([node.reading(renamed) for node in self.nodes], renamed)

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
        values += [member.output for node in self.nodes for member in node.call.members]
        values = list(dict.fromkeys(values))
        labels = {value: f"%{number}" for number, value in enumerate(values)}

        def listed(operands: Sequence[Any]) -> list[str]:
            return [labels[operand] if type(operand) is Value else "number" for operand in operands]

        def line(node: Node, *notes: str) -> str:
            arguments = ", ".join(listed([o for o in node.operands if o is not None]) + _options(node))
            return (
                f"{', '.join(listed(node.results))} = {node.name}({arguments})"
                f" : {', '.join(str(value.spec) for value in node.results)}"
                f"  # {'; '.join([node.context.source, *notes])}"
            )

        lines = [
            f"{labels[v]} = {'parameter' if v.is_parameter else 'input'} : {v.spec}" for v in self.inputs
        ]
        for node in self.nodes:
            moves = [text for _, transfer in node.call.transfers for text in _described(transfer)]
            moves += [f"beside the next {node.beside}"] * (node.beside > 0)
            lines.append(line(node, *moves))
            lines += [f"    {line(member)}" for member in node.call.members]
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


def reshard_node(value: Value, given: TensorSpec, layout: DistAttr, cause: str, context: Context) -> Node:
    call = _reshard_call(given, layout, cause)
    return Node(call, (value,), (Value(call.output),), context)


@lru_cache(maxsize=4096)
def _reshard_call(given: TensorSpec, layout: DistAttr, cause: str) -> Call:
    return _operand_reshard.make_call([given], layout, {"cause": cause})


def expand(call: Call, operands: Sequence[Any], context: Context) -> list[Node]:
    """The nodes of a call: a reshard for each operand that moves, and then the op."""
    nodes, operands = [], list(operands)
    for index, transfer in call.moved_operands:
        given = call.inputs[index]
        assert given is not None
        nodes.append(reshard_node(operands[index], given, transfer.target, call.label, context))
        operands[index] = nodes[-1].output
    outputs = tuple([spec and Value(spec) for spec in call.outputs])
    return [*nodes, Node(_without_transfers(call) if nodes else call, tuple(operands), outputs, context)]


def op_nodes(op: Op, operands: Sequence[Value], context: Context, **attrs: Any) -> list[Node]:
    """The nodes that calling the op would have recorded."""
    return expand(op.make_call([operand.stored for operand in operands], None, attrs), operands, context)


@lru_cache(maxsize=4096)
def _without_transfers(call: Call) -> Call:
    return Call(call.op, call.attrs, call.ready, call.ready, (), call.outputs)
