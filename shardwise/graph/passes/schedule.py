"""Each transfer starts as early, and finishes as late, as memory allows.

A transfer moves up if that takes no memory, and takes along what leads to it on the same terms. That brings a
gradient's reduction into `backward`, and after it the update and the gather of the new parameter. Fully
sharded parameters, which do take memory, are fetched one transfer ahead. Nothing here knows the network, so a
program has one order wherever it runs.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict, deque
from dataclasses import replace
from itertools import accumulate, pairwise

from shardwise.graph.passes.bundles import fetches_parameters
from shardwise.graph.program import Node, Program, Value
from shardwise.ops.buckets import shard_bytes
from shardwise.runtime.call import Call
from shardwise.runtime.cost import ELEMENTWISE, Cost, Free

# Handing a transfer to another thread costs about as much time as a quarter of these FLOPs.
OVERLAPPED_FROM_WORK = 2**24
_WORK_PER_BYTE = 5
# The order is made for links that are busy for this share of the time.
_LINK_LOAD = 0.5


def schedule_transfers(program: Program) -> Program:
    if not any(map(_is_transfer, program.nodes)):
        return program
    work = {call: _work(node) for call, node in {node.call: node for node in program.nodes}.items()}
    if sum(work[node.call] for node in program.nodes) < OVERLAPPED_FROM_WORK:
        return program
    return program.with_nodes(_Schedule(program, work).with_finishes())


def _is_transfer(node: Node) -> bool:
    return bool(node.call.cost) and type(node.call.op.cost) is Free


def _work(node: Node) -> int:
    call, cost = node.call, node.call.op.cost
    touched = sum(shard_bytes(spec) for spec in cost.touched(call.ready, call.outputs) if spec)
    if cost is ELEMENTWISE or not touched:
        return _WORK_PER_BYTE * touched
    inputs, outputs = (
        [spec.local_shape(spec.mesh.ranks[0]) for spec in specs if spec]
        for specs in (call.ready, call.outputs)
    )
    return _WORK_PER_BYTE * touched + cost.flops(inputs, outputs, node.signature())


class _Schedule:
    def __init__(self, program: Program, work: dict[Call, int]) -> None:
        self._program, self._work = program, work
        self._producers, self._readers = program.producers(), program.readers()
        self._ending = program.last_uses()
        self._saved: dict[Node, int] = {}
        """The bytes that a node frees, less those that it takes."""
        self._order: list[Node] = []
        self._called_at: dict[Node, int] = {}
        """Where in the new order a node would be, had it not moved."""
        self._arrange(self._movable())

    def _movable(self) -> list[Node]:
        """The transfers that free as much as they take, counting what leads to them; and that, too."""
        borrowed, free = set(self._program.inputs), []
        credit: dict[Value, int] = {}
        for node in self._program.nodes:
            cost = node.call.op.cost
            if type(cost) not in (Cost, Free):
                # Products and their like stay. Memory that is freed before one was counted on already.
                credit.clear()
                continue
            dying = [value for value in self._ending[node] if value not in node.results]
            if cost.view and not node.call.cost and _bytes(node.results) <= _bytes(node.inputs):
                if node.operands[0] in borrowed or node.operands[0] not in dying:
                    borrowed.update(node.results)
                self._saved[node] = 0
            else:
                overwritten = [node.operands[index] for index in node.call.op.overwrites]
                freed = [value for value in dying if value not in borrowed or value in overwritten]
                self._saved[node] = _bytes(freed) - _bytes(node.results)
            total = self._saved[node] + sum(credit.get(value, 0) for value in dying)
            if total >= 0 and not fetches_parameters(node):
                free.append(node)
                credit[node.output] = total
        wanted: dict[Node | None, None] = {}
        for node in reversed(free):
            if _is_transfer(node) or any(r in wanted for value in node.results for r in self._readers[value]):
                wanted[node] = None
        return list(wanted)  # type: ignore[arg-type]

    def _arrange(self, movable: list[Node]) -> None:
        """Play the program with a clock for the work and one for the links."""
        nodes = self._program.nodes
        position = {node: at for at, node in enumerate(nodes)}
        fetches = list(filter(fetches_parameters, nodes))
        # A node waits for other nodes to have run, and for positions of the program to have been reached.
        needs: dict[Node, set[Node | int]] = {node: set(self._makers(node)) for node in movable + fetches}
        for node in movable:
            needs[node] |= {r for value in self._ending[node] for r in self._readers[value] if r} - {node}
        for earlier, node in pairwise(fetches):
            needs[node].add(position[earlier])
        waiting = defaultdict(list)
        for node, events in needs.items():
            for event in events:
                waiting[event].append(node)
        ready = sorted((0.0, position[node]) for node, events in needs.items() if not events)
        sent = sum(node.call.cost for node in nodes)
        work_per_byte = _LINK_LOAD * sum(self._work[node.call] for node in nodes) / sent
        done: dict[Node, float] = {}
        clock = links = 0.0

        def operands_ready(node: Node) -> float:
            return max((done[maker] for maker in self._makers(node)), default=0.0)

        def happened(event: Node | int) -> None:
            for node in waiting.pop(event, ()):
                needs[node].remove(event)
                if not needs[node]:
                    heapq.heappush(ready, (operands_ready(node), position[node]))

        def run(node: Node) -> None:
            nonlocal clock, links
            if node not in done:
                done[node] = clock = max(clock, operands_ready(node)) + self._work[node.call]
                if node.call.cost:
                    links = max(links, clock) + node.call.cost * work_per_byte
                    # With time to spare, for a slower link or a late peer.
                    done[node] = links + node.call.cost * work_per_byte
                self._order.append(node)
                happened(node)

        for at, node in enumerate(nodes):
            while ready and ready[0][0] <= clock:
                run(nodes[heapq.heappop(ready)[1]])
            self._called_at[node] = len(self._order)
            run(node)
            happened(at)

    def _makers(self, node: Node) -> list[Node]:
        return [self._producers[value] for value in node.inputs if value in self._producers]

    def with_finishes(self) -> list[Node]:
        """A transfer finishes before its result is read or its operand overwritten, and in its turn.

        One that will free memory also finishes before as much again is put in flight.
        """
        order = self._order
        position: dict[Node | None, int] = {node: at for at, node in enumerate(order)} | {None: len(order)}
        before = [0, *accumulate(self._work[node.call] for node in order)]
        transfers = list(filter(_is_transfer, order))
        freeing = deque(node for node in transfers if self._saved[node] > 0)
        ends: dict[Node, int] = {}
        for node in transfers:
            start = position[node]
            needing = [reader for value in node.results for reader in self._readers[value]]
            needing += [r for value in node.inputs for r in self._readers[value] if _overwrites(r, value)]
            ends[node] = min((position[other] for other in needing if position[other] > start), default=start)
            if self._saved[node] > 0:
                freeing.popleft()
                behind = 0
                for later in freeing:
                    at = position[later]
                    behind += self._saved[later] * (at >= self._called_at[node])
                    if behind >= self._saved[node] and before[at] - before[start] >= OVERLAPPED_FROM_WORK:
                        ends[node] = min(ends[node], at)
                    if at >= ends[node]:
                        break
        end = math.inf
        for node in reversed(order):
            if node.call.cost:
                start = position[node]
                end = min(end, ends.get(node, start))
                if before[int(end)] - before[start] >= OVERLAPPED_FROM_WORK:
                    order[start] = replace(node, beside=int(end) - start - 1)
        return order


def _overwrites(node: Node | None, value: Value) -> bool:
    return node is not None and any(node.operands[index] is value for index in node.call.op.overwrites)


def _bytes(values: list[Value]) -> int:
    return sum(shard_bytes(value.spec) for value in values)
