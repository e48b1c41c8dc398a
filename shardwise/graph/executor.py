"""Runs a program on this rank's blocks, with no rule look-ups and no tensors in between."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from shardwise.backend import buffers
from shardwise.comm import timeline
from shardwise.graph.program import Node, Program, Value
from shardwise.runtime.call import OVERWRITTEN_FROM_BYTES


class Executor:
    """A function from the inputs' blocks to the outputs'. It has no other effects than its transfers."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._places = {value: place for place, value in enumerate(program.inputs)}
        self._blank: list[Any] = [None] * len(program.inputs)
        self._steps = [self._step(node, ending) for node, ending in reversed(program.last_uses().items())]
        self._outputs = [self._places[value] for value in program.outputs]
        self._rest = self._blank[len(program.inputs) :]

    def __call__(self, blocks: list[Any]) -> list[Any]:
        """`blocks` becomes the working memory: an input that nothing else holds may be overwritten."""
        blocks += self._rest
        is_timed = bool(timeline.recordings)
        for call, fetch, attrs, spare, out, dead, source in self._steps:
            if call.direct is not None and not spare and not is_timed:
                blocks[out[0]] = call.direct(*fetch(blocks), **attrs)
            else:
                donated = [
                    i for i, at in spare if blocks[at] is not None and buffers.is_exclusive(blocks, at)
                ]
                blocks[out[0] : out[1]] = call.run(list(fetch(blocks)), attrs, donated, source)
            for place in dead:
                blocks[place] = None
        return self.outputs(blocks)

    def outputs(self, blocks: list[Any]) -> list[Any]:
        """None for what a run that failed did not reach."""
        return [blocks[place] for place in self._outputs]

    def _step(self, node: Node, ending: list[Value]) -> tuple[Any, ...]:
        places = [self._places[o] if type(o) is Value else self._new_place(o) for o in node.operands]
        first = len(self._blank)
        self._places.update({value: self._new_place(None) for value in node.outputs})
        spare = [(index, places[index]) for index in reusable(node, ending)]
        dead = [self._places[value] for value in ending]
        return node.call, _fetcher(places), node.attrs, spare, (first, len(self._blank)), dead, node.source

    def _new_place(self, content: Any) -> int:
        self._blank.append(content)
        return len(self._blank) - 1


def reusable(node: Node, ending: list[Value]) -> list[int]:
    """The operands whose memory the op may take over, given the values that it is the last to read."""
    call = node.call
    dying = [index for index, o in enumerate(node.operands) if type(o) is Value and o in ending]
    if call.op.overwrites:
        return [i for i in dying if i in call.op.overwrites and node.inputs.count(node.operands[i]) == 1]
    if call.op.takes_out and call.output.nbytes >= OVERWRITTEN_FROM_BYTES:
        return [index for index in dying if call.ready[index] is call.output]
    return []


def _fetcher(places: list[int]) -> Callable[[list[Any]], Any]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
