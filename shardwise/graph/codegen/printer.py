"""What the printers share: each term is computed once, in the outermost loop that it can be."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardwise.backend.dtypes import identity
from shardwise.graph.codegen.arithmetic import BOOL
from shardwise.graph.codegen.loops import REDUCTIONS, Loop, Output

INDEX = np.dtype(np.int64)
Fixed = dict[int, int]
"""The values of unrolled variables."""


class Register(NamedTuple):
    name: str
    dtype: np.dtype


@dataclass
class Scope:
    """The body of a loop."""

    counters: dict[int, str] = field(default_factory=dict)
    vector: int | None = None
    """The variable that runs through the elements of a vector."""
    left: str | None = None
    """In a vector loop's last turn, how many of the elements exist."""
    lines: list[str] = field(default_factory=list)
    known: dict[Any, Register] = field(default_factory=dict)


def accumulator_dtype(reduction: str | None, dtype: np.dtype) -> np.dtype:
    """Adding float32 terms in float64 is at least as accurate as NumPy's pairwise sums."""
    return np.dtype(np.float64) if reduction == "sum" and dtype == np.float32 else dtype


class Printer:
    """A subclass spells out the primitives, memory and loops for its device."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.unrolled = loop, dict(loop.unrolled)
        self.scopes = [Scope()]
        self._names = itertools.count()

    def apply(self, name: str, dtype: np.dtype, *arguments: Register) -> Register:
        raise NotImplementedError

    def constant(self, value: Any, dtype: np.dtype) -> Register:
        raise NotImplementedError

    def number(self, place: int, dtype: np.dtype) -> Register:
        raise NotImplementedError

    def load(self, access: int, dtype: np.dtype, fixed: Fixed) -> Register:
        raise NotImplementedError

    def store(self, access: int, value: Register, fixed: Fixed) -> None:
        raise NotImplementedError

    def position(self, variable: int) -> Register:
        """The counter of a loop that is open."""
        raise NotImplementedError

    def cell(self, first: Register) -> Register:
        """A variable that `read` and `write` take."""
        raise NotImplementedError

    def read(self, cell: Register) -> Register:
        raise NotImplementedError

    def write(self, cell: Register, value: Register) -> None:
        raise NotImplementedError

    def repeat(self, variable: int, body: Callable[[], None], is_vector: bool) -> None:
        raise NotImplementedError

    def present(self, value: Register, filler: Register, variable: int | None) -> Register:
        """With `filler` in the elements past the end of a vector loop over the variable."""
        return value

    def across(self, values: list[Register], combine: Callable[..., list[Register]]) -> list[Register]:
        """The elements of vectors, combined."""
        return values

    def fresh(self) -> str:
        return f"v{next(self._names)}"

    def emit(self, *lines: str) -> None:
        self.scopes[-1].lines += lines

    def inside(self, scope: Scope, body: Callable[[], None]) -> list[str]:
        self.scopes.append(scope)
        body()
        return self.scopes.pop().lines

    def value(self, number: int, fixed: Fixed) -> Register:
        # In order, so that a long chain takes no deep recursion.
        needed = {number}
        for at in range(number, -1, -1):
            if at in needed and self.loop.terms[at].name not in REDUCTIONS:
                needed.update(self.loop.terms[at].arguments)
        found: dict[int, Register] = {}
        for at in sorted(needed):
            free, scopes = self.loop.free[at], self.scopes
            depth = max(d for d, scope in enumerate(scopes) if not d or not free.isdisjoint(scope.counters))
            key = (at, *[fixed[variable] for variable in sorted(free) if variable in self.unrolled])
            if key not in scopes[depth].known:
                self.scopes = scopes[: depth + 1]
                scopes[depth].known[key] = self._computed(at, found, fixed)
                self.scopes = scopes
            found[at] = scopes[depth].known[key]
        return found[number]

    def _computed(self, number: int, found: dict[int, Register], fixed: Fixed) -> Register:
        name, dtype, arguments, detail = self.loop.terms[number]
        if name == "load":
            return self.load(detail, dtype, fixed)
        if name == "number":
            return self.number(detail, dtype)
        if name == "constant":
            return self.constant(np.frombuffer(detail, dtype)[0], dtype)
        if name in REDUCTIONS:
            return self._reduced(number, fixed)
        return self.apply(name, dtype, *map(found.__getitem__, arguments))

    def _reduced(self, number: int, fixed: Fixed) -> Register:
        kind, dtype, (body,), variables = self.loop.terms[number]
        working = self.loop.terms[body].dtype
        working = working if number in self.loop.narrow else accumulator_dtype(kind, working)
        neutral = self._neutral(kind, working)
        cells = [self.cell(neutral), *([self.cell(self.constant(0, INDEX))] if kind[:3] == "arg" else [])]
        looped = [variable for variable in variables if variable not in self.unrolled]
        is_uniform = not any(scope.vector in self.loop.free[number] for scope in self.scopes)
        vector = looped[-1] if looped and is_uniform and not self.loop.holds_loop(number) else None

        def nest(depth: int) -> None:
            if depth < len(looped):
                return self.repeat(looped[depth], lambda: nest(depth + 1), looped[depth] == vector)
            for own in self._copies(variables):
                new = [self.present(self._as(self.value(body, fixed | own), working), neutral, vector)]
                if len(cells) > 1:
                    (variable,) = variables
                    new.append(self.constant(own[variable], INDEX) if own else self.position(variable))
                self._update(kind, cells, new)

        nest(0)
        totals = list(map(self.read, cells))
        if vector is not None:
            totals = self.across(totals, lambda a, b: self.combined(kind, a, b, in_order=False))
        return self._as(totals[-1], dtype)

    def combined(self, kind: str, old: list[Register], new: list[Register], in_order: bool = True) -> Any:
        """Each is a value, and for argmax and argmin its position. NaN wins, and then the lower position."""
        a, b = old[0], new[0]
        if kind in ("sum", "prod"):
            return [self.apply("add" if kind == "sum" else "mul", a.dtype, a, b)]
        if a.dtype == BOOL:
            return [self.apply("or" if kind == "max" else "and", BOOL, a, b)]

        def beats(x: Register, y: Register) -> Register:
            wins = self.apply("lt", BOOL, *((y, x) if kind.endswith("max") else (x, y)))
            if x.dtype.kind != "f":
                return wins
            only_nan = self.apply("and", BOOL, self.apply("ne", BOOL, x, x), self.apply("eq", BOOL, y, y))
            return self.apply("or", BOOL, wins, only_nan)

        wins = beats(b, a)
        if len(old) > 1 and not in_order:
            is_lower = self.apply("lt", BOOL, new[1], old[1])
            wins = self.apply("select", BOOL, beats(a, b), wins, self.apply("or", BOOL, wins, is_lower))
        return [self.apply("select", x.dtype, wins, y, x) for x, y in zip(old, new, strict=True)]

    def _update(self, kind: str, cells: list[Register], new: list[Register]) -> None:
        for cell, value in zip(cells, self.combined(kind, list(map(self.read, cells)), new), strict=True):
            self.write(cell, value)

    def _neutral(self, kind: str, dtype: np.dtype) -> Register:
        return self.constant(identity(kind.removeprefix("arg"), dtype), dtype)

    def _as(self, value: Register, dtype: np.dtype) -> Register:
        return value if value.dtype == dtype else self.apply("cast", dtype, value)

    def _copies(self, variables: Sequence[int]) -> Iterator[Fixed]:
        own = [variable for variable in variables if variable in self.unrolled]
        for values in itertools.product(*(range(self.unrolled[variable]) for variable in own)):
            yield dict(zip(own, values, strict=True))

    def accumulating(self, outputs: Sequence[Output], body: Callable[[], None]) -> None:
        """Keep these outputs' totals in registers while `body` runs, and then add them to memory."""
        cells = []
        for output in outputs:
            assert output.reduction is not None
            dtype = accumulator_dtype(output.reduction, self.loop.terms[output.term].dtype)
            for fixed in self._copies(self.loop.follows[output.access]):
                cell = self.cell(self._neutral(output.reduction, dtype))
                self.scopes[0].known[output, *fixed.values()] = cell
                cells.append((output, output.reduction, fixed, cell))
        body()
        for output, kind, fixed, cell in cells:
            total = [self.read(cell)]
            if self.loop.vector not in (None, *self.loop.follows[output.access]):
                total = self.across(total, lambda a, b, kind=kind: self.combined(kind, a, b))
            earlier = self.load(output.access, cell.dtype, fixed)
            self.store(output.access, self.combined(kind, [earlier], total)[0], fixed)

    def point(self) -> None:
        """The work at one point. All loads come first, so an output may take an input's place."""
        inner = {v for term in self.loop.terms if term.name in REDUCTIONS for v in term.detail}
        copies = list(self._copies([variable for variable in self.unrolled if variable not in inner]))
        values = [(o, fixed, self.value(o.term, fixed)) for fixed in copies for o in self.loop.outputs]
        for output, fixed, value in values:
            if output.reduction is None:
                self.store(output.access, value, fixed)
                continue
            own = [fixed[variable] for variable in self.loop.follows[output.access] if variable in fixed]
            cell = self.scopes[0].known[output, *own]
            neutral = self._neutral(output.reduction, cell.dtype)
            term = self.present(self._as(value, cell.dtype), neutral, self.loop.vector)
            self._update(output.reduction, [cell], [term])
