"""The ops between two cuts. A function's recorded sequences form a tree, the key to its programs."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from shardwise.graph.codegen.native import vector_functions
from shardwise.graph.executor import Executor
from shardwise.graph.passes import optimize
from shardwise.graph.program import Context, Node, Number, Program, Value, expand
from shardwise.runtime.call import Call

_KEPT_EXECUTORS = 8


class Prefix:
    """A sequence of ops. Its last is `key`: the Call, its operands' places and its first result's.

    A key that is no tuple of that kind gives the modes of the ops after it.
    """

    __slots__ = ("builds", "key", "longer", "parent", "source")

    def __init__(self, parent: Prefix | None = None, key: Any = None, source: str = "") -> None:
        self.parent, self.key, self.source = parent, key, source
        self.longer: dict[Any, Prefix] = {}
        self.builds: dict[tuple[int, ...], Build] | None = None
        """By the places that hold parameters."""


class Build:
    """A sequence as a program, and that program optimized for each set of results that was still in use."""

    def __init__(self, last: Prefix, parameters: Sequence[int], may_fuse: bool) -> None:
        self._may_fuse = may_fuse
        trail = []
        while last.parent is not None:
            trail.append(last)
            last = last.parent
        self.values: dict[int, Any] = {}
        self.inputs: dict[Any, int] = {}
        self.nodes: list[Node] = []
        self._parameters = set(parameters)
        self._executors: dict[Any, Executor] = {}
        self._keys: list[Any] = []
        modes: Any = None
        for prefix in reversed(trail):
            call, *places = prefix.key
            if type(call) is Call:
                self._add(call, places, Context(prefix.source, len(self._keys), *modes))
            else:
                modes = prefix.key

    def _add(self, call: Call, places: list[Any], context: Context) -> None:
        *given, first = places
        for place, spec, kind in zip(given, call.inputs, call.kinds, strict=False):
            if spec is not None and place not in self.values:
                # A number's place is negative.
                made = Number(kind) if place < 0 else Value(spec, place in self._parameters)
                self.values[place], self.inputs[made] = made, max(place, ~place)
        nodes = expand(call, [self.values.get(place) for place in given], context)
        self.nodes += nodes
        self.values.update(enumerate((value for node in nodes for value in node.outputs), first))
        self._keys.append((call, places, context.is_recomputed))

    @cached_property
    def digest(self) -> int:
        """Equal on two ranks if they recorded the same, and will make the same loops of it."""
        ops = [(call.digest, *rest) for call, *rest in self._keys]
        text = repr((ops, sorted(self._parameters), self._may_fuse, len(vector_functions())))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    @cached_property
    def first_transfer(self) -> Context:
        return next(node.context for node in self.nodes if node.call.cost)

    def program(self, live: Sequence[int], is_agreed: bool) -> Program:
        inputs = [value for value in self.inputs if type(value) is Value]
        return Program(inputs, self.nodes, [self.values[place] for place in live], is_agreed, self._may_fuse)

    def executor(self, live: tuple[int, ...], size: int, is_agreed: bool | None) -> tuple[Executor, bool]:
        """And whether it is new. With None for `is_agreed`, it runs the ops as they were called."""
        found = self._executors.get(key := (live, size, is_agreed))
        if found is not None:
            return found, False
        if len(self._executors) >= _KEPT_EXECUTORS:
            self._executors.clear()
        program = self.program(live, bool(is_agreed))
        made = [place for place, value in self.values.items() if value not in self.inputs]
        found = Executor(program if is_agreed is None else optimize(program), self.inputs, size, made)
        self._executors[key] = found
        return found, True
