"""The fusion pass: which ops share a loop, and which results are stored.

It walks the program backwards. A result that must be stored is a root, and starts a group or joins one over
the same frame. Any other is computed in its readers' loops, at each index at which they read it. Only speed
and memory hang on these choices, since a group can compute its members at any index.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from shardwise.backend import buffers
from shardwise.graph.codegen import native
from shardwise.graph.codegen.arithmetic import LIBRARY
from shardwise.graph.codegen.expressions import (
    Apply,
    Cases,
    Expression,
    Index,
    Read,
    Reduce,
    View,
    plain_index,
)
from shardwise.graph.codegen.fused import LoopCall
from shardwise.graph.codegen.group import Group, reduces_the_frame
from shardwise.graph.codegen.loops import SHORT_AXIS
from shardwise.graph.codegen.lowering import VIEWS, lowered, reduced_operand
from shardwise.graph.program import Node, Program, Value, internal_op
from shardwise.runtime.call import Call

# Smaller tensors stay in the cache anyway, and would not repay loading a compiler.
FUSED_FROM_ELEMENTS = 2**14

# A program has at most this many kinds of loop, and a function that has had as many gets no more.
MOST_STRUCTURES = 64
# These bound the time that compiling a group takes.
_MOST_EVALUATIONS, _MOST_CASES, _MOST_ROOTS = 100, 32, 8
# Up to this much work is done again sooner than its result is stored and fetched.
_CHEAP = 10
_MOST_REPEATS = 6
# A result much larger than all that it comes from is worth more.
_CHEAP_IF_LARGE = 200
_WORK = {
    **dict.fromkeys(("slice", "assemble", "divide", "sqrt"), 3),
    **dict.fromkeys(("diff", "remainder", "fmod"), 8),
    "floor_divide": 12,
    **dict.fromkeys(LIBRARY, 20),
}
_FEWEST_ROWS = 64


class _Use(NamedTuple):
    group: Group
    loops: tuple[Any, ...]
    """The variables of the loops around it, outermost first. Each is a length and a name."""
    at: Index


def fuse_loops(program: Program) -> Program:
    is_small = all(node.output.spec.size < FUSED_FROM_ELEMENTS for node in program.nodes)
    if not program.may_fuse or (is_small and _exchanges(program.nodes) < 2):
        return program
    alike = defaultdict(list)
    for group in filter(_is_worth_it, _Grouping(program).groups):
        alike[tuple(node.name for node in group.members)].append(group)
    commonest = sorted(alike.values(), key=len, reverse=True)[:MOST_STRUCTURES]
    groups = [group for same in commonest for group in same]
    if groups:
        last = {group.roots[0]: group for group in groups}
        roots = {root for group in groups for root in group.roots}
        nodes = [_loop(last[n]) if n in last else n for n in program.nodes if n in last or n not in roots]
        program = program.with_nodes(_in_order(nodes, program.outputs))
    return program.with_nodes(_with_thin_slices_copied(program))


def _loop(group: Group) -> Node:
    outputs = tuple(root.output for root in group.roots)
    return Node(LoopCall(group), tuple(group.operands), outputs, group.roots[0].context)


def _exchanges(nodes: Iterable[Node]) -> int:
    return sum(bool(node.call.op.exchange and node.call.cost) for node in nodes)


def _is_worth_it(group: Group) -> bool:
    """Whether it saves a pass over a large tensor, or an exchange."""
    sizes = [max(value.spec.size for value in (*node.inputs, node.output)) for node in group.members]
    copying = [node.name not in VIEWS or node.name == "full" or node.call.cost > 0 for node in group.members]
    passes = sum(copies and size >= FUSED_FROM_ELEMENTS for size, copies in zip(sizes, copying, strict=True))
    return max(passes, _exchanges(group.members)) > 1 and group.frame.size > 1 and bool(group.operands)


class _Grouping:
    def __init__(self, program: Program) -> None:
        self.groups: list[Group] = []
        self._given = set(program.inputs)
        self._expressions = {node: e for node in program.nodes if (e := _fusable(node, program.is_agreed))}
        computed = {node.output for node in self._expressions if node.name not in VIEWS}
        for node in program.nodes:
            # BLAS is the best at a matrix that lies in memory.
            is_product = node.name in ("matmul", "einsum") and len({v.spec.shape for v in node.inputs}) > 1
            if is_product and reduced_operand(node) not in computed:
                self._expressions.pop(node, None)
        self._estimate(program)
        self._uses: defaultdict[Value, dict[_Use, None]] = defaultdict(dict)
        self._needed = dict.fromkeys(program.outputs, len(program.nodes))
        """Where a value is first read from memory, other than by the groups that use it."""
        for position, node in reversed(list(enumerate(program.nodes))):
            self._place(node, position)

    def _estimate(self, program: Program) -> None:
        """For each value, the work since the last that will be stored, and the largest of those."""
        self._work: dict[Value, int] = {}
        self._source_size: dict[Value, int] = {}
        readers = program.readers()
        stored: set[Value] = set()
        for node, expression in self._expressions.items():
            fresh = [value for value in node.inputs if value in self._work and value not in stored]
            # What is broadcast is computed outside the inner loops.
            inner = {value for value in fresh if SHORT_AXIS * value.spec.size >= node.output.spec.size}
            work = _WORK.get(node.name, node.name not in VIEWS) + sum(map(self._work.__getitem__, inner))
            is_heavy = type(expression) is Reduce or (type(expression) is Cases and expression.otherwise)
            self._work[node.output] = min(work + bool(is_heavy) * _CHEAP, 10 * _CHEAP_IF_LARGE)
            sizes = [self._source_size[v] if v in fresh else v.spec.size for v in node.inputs]
            self._source_size[node.output] = max(sizes, default=0)
            others = readers[node.output]
            is_shifted = any(r is not None and r.name in ("slice", "assemble", "diff") for r in others)
            is_kept = any(reader not in self._expressions for reader in others)
            if is_kept or (is_shifted and self._work[node.output] > _CHEAP and not self._is_large(node)):
                stored.add(node.output)

    def _is_large(self, node: Node) -> bool:
        value = node.output
        return 4 * self._source_size[value] <= value.spec.size and self._work[value] <= _CHEAP_IF_LARGE

    def _place(self, node: Node, position: int) -> None:
        expression = self._expressions.get(node)
        if expression is not None:
            uses, is_needed = list(self._uses.get(node.output, ())), node.output in self._needed
            is_view = node.name in VIEWS
            if uses and (not is_needed or (is_view and not node.call.cost)) and self._inlines(node, uses):
                for use in uses:
                    self._include(node, expression, use)
                if not is_needed:
                    return
            elif not is_view:
                return self._add_root(node, expression, position, uses)
        for value in node.inputs:
            self._need(value, position)

    def _need(self, value: Value, position: int) -> None:
        self._needed[value] = min(position, self._needed.get(value, position))

    def _inlines(self, node: Node, uses: list[_Use]) -> bool:
        expression = self._expressions[node]
        has_edges = bool(node.call.cost) or node.name in ("assemble", "concatenate", "diff")
        for group, loops, index in uses:
            # Only the frame is cut into regions.
            if has_edges and any(at.variable in loops[group.frame.ndim :] for at in index):
                return False
            if has_edges and sum(type(other) is Cases for other in group.members.values()) >= _MOST_CASES:
                return False
        if node.name in VIEWS or (type(expression) is Cases and expression.otherwise is None):
            return len(uses) <= _MOST_EVALUATIONS
        if any(use.group.evaluations >= _MOST_EVALUATIONS or not _is_hoisted(use) for use in uses):
            return False
        if type(expression) is Reduce and not all(_nests(node, expression, use) for use in uses):
            return False
        if self._holds_inputs_long(node, uses):
            return False
        if len({(use.group, use.at) for use in uses}) == 1:
            return True
        is_unshifted = all(at.step in (0, 1) and not at.offset for use in uses for at in use.at)
        is_cheap = self._work[node.output] <= _CHEAP and len({use.group for use in uses}) == 1
        return len(uses) <= _MOST_REPEATS and (is_cheap or (is_unshifted and self._is_large(node)))

    def _holds_inputs_long(self, node: Node, uses: list[_Use]) -> bool:
        """A running total that was put off to its last reader would keep all of its terms alive."""
        size, last = node.output.spec.size, max(use.group.position for use in uses)
        terms = {value for value in node.inputs if value.spec.size >= size} - self._given
        if len(terms) < 2 or self._is_large(node):
            return False
        recent = self.groups[-_MOST_ROOTS:]
        return sum(group.position < last and 2 * group.frame.size >= size for group in recent) > 1

    def _add_root(self, node: Node, expression: Expression, position: int, uses: list[_Use]) -> None:
        frame, body, reduced = node.output.spec, expression, None
        if type(expression) is Reduce and reduces_the_frame(expression):
            frame, body, reduced = reduced_operand(node).spec, expression.body, expression.axes
        loops = tuple((length, axis) for axis, length in enumerate(frame.shape))
        index = plain_index(frame.shape, loops)

        def can_join(group: Group) -> bool:
            own = group.frame
            return (
                (own.shape, own.attr, own.device) == (frame.shape, frame.attr, frame.device)
                and len(group.roots) < _MOST_ROOTS
                and group.evaluations < _MOST_EVALUATIONS
                and (reduced is None or group.reduced in (None, reduced))
                and self._needed.get(node.output, math.inf) > group.position
                and all(
                    use.group.position > group.position or (reduced is None and use == (group, loops, index))
                    for use in uses
                )
            )

        group = next(filter(can_join, self.groups[: -_MOST_ROOTS - 1 : -1]), None)
        if group is None:
            self.groups.append(group := Group(frame, position))
        group.roots.append(node)
        group.reduced = group.reduced if reduced is None else reduced
        self._include(node, body, _Use(group, loops, index))

    def _include(self, node: Node, body: Expression, use: _Use) -> None:
        group = use.group
        group.members[node] = self._expressions[node]
        group.evaluations += node.name not in VIEWS
        # Where much of a tensor changes ranks, fetching all that it is computed from would send more.
        is_far = 4 * node.call.cost > node.output.spec.nbytes
        for value, loops, index in _reads(body, use.loops, use.at):
            if is_far:
                self._need(value, group.position)
            self._uses[value][_Use(group, loops, index)] = None


def _fusable(node: Node, is_agreed: bool) -> Expression | None:
    expression = lowered(node)
    if expression is None:
        return None
    spec = node.output.spec
    function = LIBRARY.get(node.name)
    if function is not None and spec.device == "cpu" and function not in native.vector_functions():
        return None
    if type(expression) is Reduce and not reduces_the_frame(expression) and not _is_along_rows(expression):
        return None
    # Unless the ranks have agreed, one might fuse what another does not. Replicas could then round apart.
    rounds = function is not None or (type(expression) is Reduce and spec.dtype.kind == "f")
    return None if rounds and spec.attr.has_replicas and not is_agreed else expression


def _reads(expression: Any, loops: tuple[Any, ...], index: Index) -> Iterator[tuple[Value, Any, Index]]:
    if type(expression) is Read and type(expression.operand) is Value:
        yield expression.operand, loops, index
    elif type(expression) is View:
        yield from _reads(expression.source, loops, expression.source_index(index))
    elif type(expression) is Apply:
        for argument in dict.fromkeys(expression.arguments):
            yield from _reads(argument, loops, index)
    elif type(expression) is Reduce:
        own = tuple((length, expression, axis) for axis, length in enumerate(expression.lengths))
        # The reduction runs outside the loops that it does not follow.
        followed = {at.variable for at in index}
        around = tuple(loop if loop in followed else (1, None) for loop in loops)
        yield from _reads(expression.body, around + own, expression.body_index(index, own))
    elif type(expression) is Cases:
        # A point lies in one piece, so of several from one source, as in a roll, only the largest counts.
        by_size = sorted(expression.pieces, key=lambda piece: math.prod(map(len, piece[0])))
        largest = {getattr(piece, "source", piece): piece for _, piece in by_size}
        for piece in (*largest.values(), expression.otherwise):
            yield from _reads(piece, loops, index)


def _long(variables: Any) -> list[Any]:
    return [variable for variable in variables if variable is not None and variable[0] > SHORT_AXIS]


def _is_hoisted(use: _Use) -> bool:
    """Whether each element is computed once, since the loops that it follows are the outermost."""
    followed = set(_long(at.variable for at in use.at))
    return followed == set(_long(use.loops)[: len(followed)])


def _is_along_rows(reduce: Reduce) -> bool:
    long = [axis in reduce.axes for axis, length in enumerate(reduce.shape) if length > SHORT_AXIS]
    return long == sorted(long)


def _nests(node: Node, reduce: Reduce, use: _Use) -> bool:
    """Whether a reduction can be a loop inside its reader's."""
    spec = node.output.spec
    # On a GPU each point of the frame has a thread, and all would repeat their row's reduction.
    is_shared = spec.device != "cpu" and len(_long(at.variable for at in use.at)) < len(_long(use.loops))
    is_deep = len(use.loops) > use.group.frame.ndim + 2
    is_whole = not spec.attr.partial and spec.size >= _FEWEST_ROWS
    return is_whole and _is_along_rows(reduce) and not is_shared and not is_deep


def _in_order(nodes: list[Node], outputs: list[Value]) -> list[Node]:
    """Those that the outputs need, each after its inputs, and otherwise as they stand."""
    producers = {value: node for node in nodes for value in node.results}
    needed, stack = set(), [producers[value] for value in outputs if value in producers]
    while stack:
        if (node := stack.pop()) not in needed:
            needed.add(node)
            stack += [producers[value] for value in node.inputs if value in producers]
    done: dict[Node, None] = {}
    stack = [node for node in reversed(nodes) if node in needed]
    while stack:
        missing = [producers[v] for v in stack[-1].inputs if v in producers and producers[v] not in done]
        if missing:
            stack += missing
        else:
            done[stack.pop()] = None
    return list(done)


def _copied_slice(x: Any, *, index: Any, site: Any) -> Any:
    return buffers.copy(x.reshape(site.shape))


_slice_copy = internal_op("slice", _copied_slice)
_slice_copy.takes_site = True


def _with_thin_slices_copied(program: Program) -> list[Node]:
    """In `u[0] = u[1]`, a view of the row would make the write copy all of u."""
    written = {node.operands[at] for node in program.nodes for at in node.call.op.overwrites}
    nodes = []
    for node in program.nodes:
        call = node.call
        if (
            node.name == "slice"
            and node.operands[0] in written
            and 4 * call.output.size < node.operands[0].spec.size
        ):
            node = replace(
                node,
                call=Call(_slice_copy, call.attrs, call.inputs, call.ready, call.transfers, call.outputs),
            )
        nodes.append(node)
    return nodes
