"""The one description of a loop nest, and how a region's is arranged: order, unrolling, the SIMD axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from shardwise.graph.codegen.arithmetic import LIBRARY
from shardwise.graph.codegen.regions import Access, Region, Term

SHORT_AXIS = 4
"""Up to this length, an axis is unrolled."""
_SHORT_REDUCTION = 16
_MOST_COPIES = 16
REDUCTIONS = frozenset({"sum", "prod", "max", "min", "argmax", "argmin"})
NARROW_SUM = 32
"""Up to this many float32 terms are added in float32, and more in float64."""
_SLOW = {**dict.fromkeys(LIBRARY.values(), 30), "div": 8, "rem": 8, "sqrt": 8}


class Output(NamedTuple):
    term: int
    access: int
    reduction: str | None
    """If set, the term is reduced into what the output holds."""


@dataclass(frozen=True)
class Loop:
    """All that shapes the code. Long lengths, strides and numbers are its arguments."""

    terms: tuple[Term, ...]
    outputs: tuple[Output, ...]
    follows: tuple[tuple[int, ...], ...]
    """For each access, the variables that it has a stride for."""
    dense: tuple[int | None, ...]
    """For each access, the variable along which its elements are neighbours."""
    order: tuple[int, ...]
    """The frame's variables that are loops, outermost first."""
    variables: int
    unrolled: tuple[tuple[int, int], ...] = ()
    """Variables and their lengths."""
    vector: int | None = None
    """The one of `order` that advances by a SIMD vector."""
    narrow: frozenset[int] = frozenset()
    """The sums among the terms that are short enough to be taken in their own dtype."""

    @cached_property
    def free(self) -> list[frozenset[int]]:
        """For each term, the variables that it depends on."""
        free: list[frozenset[int]] = []
        for term in self.terms:
            own = frozenset(self.follows[term.detail] if term.name == "load" else ())
            bound = term.detail if term.name in REDUCTIONS else ()
            free.append(own.union(*map(free.__getitem__, term.arguments)).difference(bound))
        return free

    @cached_property
    def width(self) -> int:
        """The elements of a vector. It is the same on every processor, and so is the order of sums."""
        return 8 if any(term.dtype.itemsize == 8 for term in self.terms) else 16

    def holds_loop(self, number: int) -> bool:
        """Whether a reduction has another inside it that is not unrolled."""
        own, unrolled = self.terms[number].detail, dict(self.unrolled)
        return any(
            term.name in REDUCTIONS and not free.isdisjoint(own) and set(term.detail) - set(unrolled)
            for term, free in zip(self.terms, self.free, strict=True)
        )


class Arranged(NamedTuple):
    loop: Loop
    lengths: list[int]
    accesses: list[Access]
    places: dict[int, tuple[int, int]]
    """For an axis that leads a variable, that variable and how far it runs for each step of the axis."""


def arranged(
    region: Region, outputs: Sequence[Output], axes: list[int], is_edge: bool, for_simd: bool
) -> Arranged:
    """`axes` are the frame's, outermost first.

    An edge is a small part of the work, and takes a plain form that other edges can share.
    """
    terms, lengths, accesses = tuple(region.terms), list(map(len, region.ranges)), region.accesses
    frame = list(range(len(region.box)))
    is_flat = len(lengths) == len(frame)
    if is_edge and is_flat:
        order = sorted(frame, key=lengths.__getitem__) if for_simd else frame
        kept = {output.access for output in outputs if output.reduction}
        accesses = [
            a._replace(
                strides={
                    at: a.strides.get(v, 0) for at, v in enumerate(order) if v in a.strides or n not in kept
                }
            )
            for n, a in enumerate(accesses)
        ]
        follows = tuple(tuple(access.strides) for access in accesses)
        loop = Loop(terms, tuple(outputs), follows, (None,) * len(follows), tuple(frame), len(frame))
        places = {axis: (at, 1) for at, axis in enumerate(order)}
        loop = replace(loop, vector=frame[-1] if for_simd else None)
        return Arranged(loop, [lengths[v] for v in order], accesses, places)

    order = [variable for variable in axes if lengths[variable] > 1]
    places = {axis: (axis, 1) for axis in order}
    for outer, inner in pairwise(order[:]):
        # Two axes that every access walks as one are one loop.
        if all(_walks_as_one(access.strides, outer, inner, lengths[inner]) for access in accesses):
            order.remove(outer)
            del places[inner]
            places |= {a: (inner, n * lengths[inner]) for a, (v, n) in places.items() if v == outer}
            lengths[inner], lengths[outer] = lengths[inner] * lengths[outer], 1
    gone = set(frame) - set(order)
    accesses = [a._replace(strides={v: s for v, s in a.strides.items() if v not in gone}) for a in accesses]
    dense = tuple(next((v for v, s in a.strides.items() if s == a.itemsize), None) for a in accesses)
    sums = [number for number, term in enumerate(terms) if term.name == "sum"]
    narrow = frozenset(n for n in sums if math.prod(lengths[v] for v in terms[n].detail) <= NARROW_SUM)
    follows = tuple(tuple(access.strides) for access in accesses)
    plain = Loop(terms, tuple(outputs), follows, dense, tuple(order), len(lengths), narrow=narrow)
    if not for_simd:
        return Arranged(plain, lengths, accesses, places)
    candidates = [_unrolled(replace(plain, vector=vector), lengths) for vector in (*order[::-1], None)]
    return Arranged(min(candidates, key=lambda loop: _cycles(loop, lengths)), lengths, accesses, places)


def memory_order(regions: Sequence[Region]) -> list[int]:
    """The frame's axes as its inputs lie in memory, if they all agree; else in C order."""
    region = max(regions, key=lambda region: math.prod(map(len, region.box)))
    frame = list(range(len(region.box)))
    long = [variable for variable in frame if len(region.box[variable]) > 1]
    loads = [region.accesses[term.detail].strides for term in region.terms if term.name == "load"]
    orders = {tuple(sorted(long, key=lambda v: -abs(s[v]))) for s in loads if all(map(s.get, long))}
    if len(orders) != 1 or len(region.ranges) > len(frame):
        return frame
    ordered = iter(orders.pop())
    return [next(ordered) if variable in long else variable for variable in frame]


def _walks_as_one(strides: dict[int, int], outer: int, inner: int, length: int) -> bool:
    if outer not in strides or inner not in strides:
        return outer not in strides and inner not in strides
    return strides[outer] == strides[inner] * length


def _unrolled(loop: Loop, lengths: list[int]) -> Loop:
    unrolled: dict[int, int] = {}
    for variable in reversed(loop.order):
        fits = math.prod(unrolled.values()) * lengths[variable] <= _MOST_COPIES
        if variable != loop.vector and lengths[variable] <= SHORT_AXIS and fits:
            unrolled[variable] = lengths[variable]
    for number, term in enumerate(loop.terms):
        if term.name in REDUCTIONS:
            is_innermost = loop.vector in loop.free[number] and not loop.holds_loop(number)
            if math.prod(lengths[v] for v in term.detail) <= (
                _SHORT_REDUCTION if is_innermost else SHORT_AXIS
            ):
                unrolled.update((variable, lengths[variable]) for variable in term.detail)
    order = tuple(variable for variable in loop.order if variable not in unrolled)
    return replace(loop, order=order, unrolled=tuple(unrolled.items()))


def _cycles(loop: Loop, lengths: list[int]) -> float:
    """A rough count, to choose among the ways to use SIMD."""
    unrolled = dict(loop.unrolled)
    vectors = {loop.vector}
    for number, term in reversed(list(enumerate(loop.terms))):
        if term.name in REDUCTIONS and vectors.isdisjoint(loop.free[number]) and not loop.holds_loop(number):
            vectors.update(set(term.detail[-1:]) - set(unrolled))

    def trips(variables: frozenset[int]) -> int:
        depth = max((at + 1 for at, v in enumerate(loop.order) if v in variables), default=0)
        around = variables.union(loop.order[:depth])
        return math.prod(-(-lengths[v] // loop.width) if v in vectors else lengths[v] for v in around)

    def moving(access: int) -> int:
        along = vectors.intersection(loop.follows[access])
        return trips(frozenset(loop.follows[access])) * (
            2 * loop.width if along - {loop.dense[access]} else 1
        )

    total = 0
    for term, free in zip(loop.terms, loop.free, strict=True):
        total += moving(term.detail) if term.name == "load" else trips(free) * _SLOW.get(term.name, 1)
        if term.name in REDUCTIONS:
            total += trips(free.union(term.detail)) + 8 * trips(free) * (not vectors.isdisjoint(term.detail))
    for output in loop.outputs:
        is_across = output.reduction is not None and loop.vector not in (None, *loop.follows[output.access])
        total += moving(output.access) * (10 if is_across else 1)
    return total + trips(frozenset(loop.order))
