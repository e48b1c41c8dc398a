"""Reading an einsum equation, and breaking it into diagonals, sums and products of two operands. Pure."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from shardwise.errors import ArgumentError, ShapeError
from shardwise.layout import Shape

LETTERS = string.ascii_uppercase + string.ascii_lowercase
"""In the order of NumPy's integer labels."""

_TERM = r"[A-Za-z]*(\.\.\.[A-Za-z]*)?"


@dataclass(frozen=True)
class Simplification:
    """What happens to an operand alone: diagonals, each of which becomes the last axis, then a sum."""

    diagonals: tuple[tuple[int, int], ...]
    summed: tuple[int, ...]


@dataclass(frozen=True)
class EinsumSteps:
    simplifications: tuple[Simplification, ...]
    products: tuple[tuple[int, int, str], ...]
    """Two positions in the list of operands, and their equation. The product joins the end of the list."""
    axes: tuple[int, ...]
    """The transpose that finishes an equation with one operand."""

    @cached_property
    def is_one_product(self) -> bool:
        return self.simplifications == (Simplification((), ()),) * 2


@lru_cache(maxsize=1024)
def plan_einsum(equation: str, *shapes: Shape) -> EinsumSteps:
    terms, out = _expanded(equation, shapes)
    sizes = _sizes(equation, terms, shapes)
    # An axis of length 1 that is broadcast has nothing in common with its namesakes.
    full = [
        "".join(letter for letter, length in zip(term, shape, strict=True) if length == sizes[letter])
        for term, shape in zip(terms, shapes, strict=True)
    ]
    simplifications, kept = [], []
    for index, term in enumerate(terms):
        diagonals = []
        while repeated := next((letter for letter in term if term.count(letter) > 1), None):
            first = term.index(repeated)
            diagonals.append((first, term.index(repeated, first + 1)))
            term = term.replace(repeated, "", 2) + repeated
        needed = set(full[index]) & set(out).union(*full[:index], *full[index + 1 :])
        summed = tuple(axis for axis, letter in enumerate(term) if letter not in needed)
        simplifications.append(Simplification(tuple(diagonals), summed))
        kept.append("".join(letter for letter in term if letter in needed))
    axes = tuple(map(kept[0].index, out)) if len(kept) == 1 else ()
    return EinsumSteps(tuple(simplifications), _products(kept, out, sizes), axes)


def _expanded(equation: str, shapes: Sequence[Shape]) -> tuple[list[str], str]:
    """The operands' terms and the result's, with unused letters in place of "..."."""
    text = equation.replace(" ", "")
    if not re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text):
        raise ArgumentError(f"einsum: {equation!r} is not an equation of letters, such as 'ij,...jk->...ik'")
    inputs, arrow, out = text.partition("->")
    terms = inputs.split(",")
    if len(terms) != len(shapes):
        raise ArgumentError(f"einsum: {equation!r} names {len(terms)} operands, but got {len(shapes)}")
    extra = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=True)]
    for term, shape, count in zip(terms, shapes, extra, strict=True):
        if count < 0 or (count and "..." not in term):
            raise ShapeError(f"einsum: the term {term!r} does not fit an operand of shape {shape}")
    if not arrow:
        out = "..." + "".join(letter for letter in LETTERS if inputs.count(letter) == 1)
    for letter in out.replace("...", ""):
        if out.count(letter) > 1 or letter not in inputs:
            raise ArgumentError(
                f"einsum: the result of {equation!r} repeats {letter!r}, or no operand has it"
            )
    dots = [letter for letter in LETTERS if letter not in inputs][: max(extra)]
    if len(dots) < max(extra):
        raise ArgumentError(f"einsum: {equation!r} needs more than {len(LETTERS)} different axes")
    if dots and "..." not in out:
        raise ShapeError(
            f"einsum: the operands of {equation!r} have axes under '...', so the result needs it"
        )
    own = ["".join(dots[len(dots) - count :]) for count in extra]
    return [t.replace("...", d) for t, d in zip(terms, own, strict=True)], out.replace("...", "".join(dots))


def _sizes(equation: str, terms: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for letter, length in zip(term, shape, strict=True):
            known = sizes.setdefault(letter, length)
            if length != shape[term.index(letter)] or (length != known and 1 not in (length, known)):
                raise ShapeError(
                    f"einsum: shapes {', '.join(map(str, shapes))} do not fit {equation!r}: "
                    f"an axis of length {known} meets one of {length}"
                )
            sizes[letter] = length if known == 1 else known
    return sizes


def _products(terms: list[str], out: str, sizes: dict[str, int]) -> tuple[tuple[int, int, str], ...]:
    """Greedily, the pair whose product grows the data least."""

    def size(term: str) -> int:
        return math.prod(sizes[letter] for letter in term)

    def result(pair: tuple[int, int]) -> str:
        needed = set(out).union(*(term for index, term in enumerate(terms) if index not in pair))
        return "".join(
            letter for letter in dict.fromkeys(terms[pair[0]] + terms[pair[1]]) if letter in needed
        )

    products = []
    while len(terms) > 1:
        first, second = min(
            itertools.combinations(range(len(terms)), 2),
            key=lambda pair: size(result(pair)) - size(terms[pair[0]]) - size(terms[pair[1]]),
        )
        made = out if len(terms) == 2 else result((first, second))
        products.append((first, second, f"{terms[first]},{terms[second]}->{made}"))
        terms = [*(term for index, term in enumerate(terms) if index not in (first, second)), made]
    return tuple(products)


def from_sublists(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The equation and operands for NumPy's other spelling, einsum(x, [0, 1], y, [1, 2], [0, 2])."""

    def term(labels: Any) -> str:
        if not isinstance(labels, list | tuple) or any(
            label is not ... and label not in range(len(LETTERS)) for label in labels
        ):
            raise ArgumentError(
                "call it as einsum('ij,jk->ik', x, y), or einsum(x, [0, 1], y, [1, 2], [0, 2])"
            )
        return "".join("..." if label is ... else LETTERS[label] for label in labels)

    equation = ",".join(map(term, arguments[1::2]))
    return (equation + "->" + term(arguments[-1]) if len(arguments) % 2 else equation, *arguments[:-1:2])
