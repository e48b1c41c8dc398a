"""Runs a program on this rank's blocks, with no rule look-ups and no tensors in between."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.comm.background import in_flight, overlapping
from shardwise.comm.log import made_at
from shardwise.comm.overlap import overlaps, started
from shardwise.graph.program import Node, Program, Value


class Executor:
    """Its memory is a list. The first `size` entries are the caller's, with the inputs at their `places`.

    Those at `results` are empty.
    """

    def __init__(
        self, program: Program, places: Mapping[Any, int], size: int, results: Iterable[int] = ()
    ) -> None:
        self.program = program
        self._places: dict[Any, int] = {**places, None: size}
        self._size = size + 1
        self._steps = [self._step(node, ending) for node, ending in reversed(program.last_uses().items())]
        self._rest = [None] * (self._size - size)
        self._errors = {node.context.errors for node in program.nodes}
        self._early = {node.call.transfers[0][1] for node in program.nodes if node.beside}
        used = {self._places[operand] for node in program.nodes for operand in node.operands}
        kept = used | {self._places[value] for value in program.outputs} | set(results)
        self._unread = [place for place in range(size) if place not in kept]
        self.outputs = [self._places[value] for value in program.outputs]
        """Where the results lie after a run."""

    def run(self, memory: list[Any], errors: Any, sources: Sequence[str] | None) -> None:
        """An input that nothing else holds may be overwritten.

        `errors` is NumPy's present way with floating-point errors. `sources` are the lines of this run's
        ops, while a log or profile needs them; else those of the first run serve.
        """
        memory += self._rest
        for place in self._unread:
            memory[place] = None
        if self._early and any(map(overlaps, self._early)):
            with overlapping():
                self._run_overlapped(memory, sources)
            return
        node = None
        try:
            if sources is None and len(self._errors) == 1 and errors in self._errors:
                for node, call, fetch, spare, out, dead in self._steps:
                    if call.direct is None or spare:
                        memory[out] = _run(node, fetch, spare, memory, node.context.source)
                    else:
                        memory[out] = call.direct(*fetch(memory))
                    for place in dead:
                        memory[place] = None
                return
            for node, _, fetch, spare, out, dead in self._steps:
                source = sources[node.context.position] if sources else node.context.source
                with np.errstate(**dict(node.context.errors or ())):
                    memory[out] = _run(node, fetch, spare, memory, source)
                for place in dead:
                    memory[place] = None
        except Exception as error:
            assert node is not None
            _note(error, node)
            raise

    def _run_overlapped(self, memory: list[Any], sources: Sequence[str] | None) -> None:
        due: dict[int, list[tuple[Any, Any]]] = {}
        for at, (node, call, fetch, spare, out, dead) in enumerate(self._steps):
            source = sources[node.context.position] if sources else node.context.source
            if node.beside and (in_flight or overlaps(call.transfers[0][1])):
                token = made_at.set(source)
                flight = started(call.transfers[0][1], partial(_noted, node, call.run, list(fetch(memory))))
                made_at.reset(token)
                due.setdefault(at + node.beside, []).append((out, flight))
            else:
                memory[out] = _noted(node, _run, node, fetch, spare, memory, source)
            for place in dead:
                memory[place] = None
            for place, flight in due.pop(at, ()):
                memory[place] = flight.finish()

    def _step(self, node: Node, ending: list[Value]) -> tuple[Any, ...]:
        places = [self._places[operand] for operand in node.operands]
        first, self._size = self._size, self._size + len(node.outputs)
        self._places.update({value: at for at, value in enumerate(node.outputs, first) if value})
        spare = [(index, places[index]) for index in reusable(node, ending)]
        out = first if node.call.has_one_output else slice(first, self._size)
        return node, node.call, _fetcher(places), spare, out, [self._places[value] for value in ending]


def _note(error: Exception, node: Node) -> None:
    if not any(note.startswith("It arose in") for note in getattr(error, "__notes__", ())):
        error.add_note(f"It arose in {node.call.label}, which was called at {node.context.source}.")


def _noted(node: Node, action: Callable[..., Any], *arguments: Any) -> Any:
    errors: Any = dict(node.context.errors or ())
    try:
        with np.errstate(**errors):
            return action(*arguments)
    except Exception as error:
        _note(error, node)
        raise


def _run(node: Node, fetch: Any, spare: list[tuple[int, int]], memory: list[Any], source: str) -> Any:
    donated = [i for i, at in spare if memory[at] is not None and buffers.is_exclusive(memory, at)]
    token = made_at.set(source)
    try:
        return node.call.run(list(fetch(memory)), donated)
    finally:
        made_at.reset(token)


def reusable(node: Node, ending: list[Value]) -> list[int]:
    """The operands whose memory the op may take over, given the values that it is the last to read."""
    call = node.call
    dying = [index for index in call.donatable if node.operands[index] in ending]
    return [i for i in dying if not call.op.overwrites or node.inputs.count(node.operands[i]) == 1]


def _fetcher(places: list[int]) -> Callable[[list[Any]], Any]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
