"""An op's signature: which axes of its inputs and outputs are the same axis."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwise.errors import ArgumentError, ShapeError
from shardwise.layout import Shape

Factor = Hashable
Axes = tuple[Factor | None, ...]
"""The factor of each axis of a tensor. Axes with one factor are split alike; None must stay whole."""


@dataclass(frozen=True)
class Signature:
    """An absent input or output has None in place of its axes."""

    inputs: tuple[Axes | None, ...]
    outputs: tuple[Axes | None, ...]
    shapes: tuple[Shape | None, ...]
    """Of the outputs."""
    linear: tuple[tuple[int, ...], ...] = ()
    """Sets of inputs in which the op is linear: ((0,), (1,)) for a product, ((0, 1),) for a sum."""
    reduction: str = "sum"
    """How the op reduces factors that its outputs lack; `linear` refers to partials of this kind."""
    only_moves: bool = False
    """The op only moves elements, so partials of any kind pass through the inputs in `linear`."""
    reduced: tuple[frozenset[Factor], ...] | None = None
    """The factors that each output is reduced over. By default, those that no output has."""
    addends: Mapping[int, int] = field(default_factory=dict)
    """Inputs that are added to an output (input -> output), and so must be partial where it is."""
    relocates: bool = True
    """Whether a mesh dim that has to leave its axis may move to another."""

    def reduced_factors(self) -> tuple[frozenset[Factor], ...]:
        if self.reduced is not None:
            return self.reduced
        lost = factors_of(self.inputs) - factors_of(self.outputs)
        return (lost,) * len(self.outputs)

    @classmethod
    def parse(cls, text: str, shapes: Sequence[Shape | None], *, whole: str = "", **fields: Any) -> Signature:
        """Read einsum notation, such as "...mk,kn->...mn". Axes under "..." broadcast as in NumPy.

        Letters in `whole` must not be split; other letters that the outputs lack are reduced.
        """
        if text.count("->") != 1:
            raise ArgumentError(f"signature {text!r} needs one '->', as in 'mk,kn->mn'")
        inputs, outputs = (side.split(",") for side in text.replace(" ", "").split("->"))
        if len(inputs) != len(shapes):
            raise ArgumentError(f"signature {text!r} has {len(inputs)} inputs, but got {len(shapes)}")
        labels = [
            None if shape is None else _labels(term, shape)
            for term, shape in zip(inputs, shapes, strict=True)
        ]
        sizes = factor_sizes(labels, shapes)
        batch = sorted(label for label in sizes if isinstance(label, int))
        results = [_expand(term, batch) for term in outputs]
        if unknown := factors_of(results) - set(sizes):
            raise ArgumentError(
                f"signature {text!r}: no input has the output axis {min(map(str, unknown))!r}"
            )
        out_shapes = tuple(tuple(sizes[label] for label in result) for result in results)
        skip = frozenset(whole)

        def axes(names: Axes, shape: Shape) -> Axes:
            pairs = zip(names, shape, strict=True)
            return tuple([None if name in skip or sizes[name] != length else name for name, length in pairs])

        return cls(
            tuple(
                None if n is None or s is None else axes(n, s) for n, s in zip(labels, shapes, strict=True)
            ),
            tuple(map(axes, results, out_shapes)),
            out_shapes,
            **fields,
        )

    @classmethod
    def elementwise(cls, shapes: Sequence[Shape | None], outputs: int = 1, **fields: Any) -> Signature:
        return cls.parse(
            ",".join(["..."] * len(shapes)) + "->" + ",".join(["..."] * outputs), shapes, **fields
        )

    @classmethod
    def along(
        cls, shapes: Sequence[Shape], whole: Sequence[int], out: Shape | None = None, **fields: Any
    ) -> Signature:
        """For an op that works along the axes `whole` of its inputs, and keeps the others apart."""
        axes = tuple(None if axis in whole else axis for axis in range(len(shapes[0])))
        return cls((axes,) * len(shapes), (axes,), (shapes[0] if out is None else out,), **fields)


def factors_of(tensors: Sequence[Axes | None]) -> frozenset[Factor]:
    return frozenset([factor for axes in tensors for factor in axes or () if factor is not None])


def factor_sizes(labels: Sequence[Axes | None], shapes: Sequence[Shape | None]) -> dict[Factor, int]:
    """The length of each label. Only integer labels, which stand for "...", broadcast."""
    sizes: dict[Factor, int] = {}
    for names, shape in zip(labels, shapes, strict=True):
        for name, length in zip(names or (), shape or (), strict=True):
            known = sizes.setdefault(name, length)
            if known == length:
                continue
            if not isinstance(name, int) or 1 not in (known, length):
                listed = " and ".join(str(shape) for shape in shapes if shape is not None)
                fault = "cannot be broadcast together" if isinstance(name, int) else "do not match"
                raise ShapeError(f"shapes {listed} {fault}: an axis of length {known} meets one of {length}")
            sizes[name] = known * length
    return sizes


def _labels(term: str, shape: Shape) -> Axes:
    named = len(term.replace("...", ""))
    if len(shape) < named or (len(shape) > named and "..." not in term):
        least = "at least " if "..." in term else ""
        raise ShapeError(f"expected {least}{named} axes for the operand {term!r}, but got shape {shape}")
    return _expand(term, range(named - len(shape), 0))


def _expand(term: str, batch: Sequence[int]) -> Axes:
    before, dots, after = term.partition("...")
    return (*before, *(batch if dots else ()), *after)
