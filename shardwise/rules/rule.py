"""Rules by name, and the three questions that each answers."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError, AxisError, LayoutError, ShapeError, ShardwiseError
from shardwise.layout import ProcessMesh, Shape, TensorSpec
from shardwise.rules.signature import Signature
from shardwise.rules.solver import Choice, gradient_signature, layouts, solve, solve_backward

SignatureFunction = Callable[..., Signature]
"""Takes the inputs' shapes (None where absent) by position, and the op's options by keyword."""


@dataclass(frozen=True)
class SpmdInfo:
    """Reshard the inputs to `inputs`; the local kernel then gives `outputs`. Both hold DistAttrs."""

    inputs: list[Any]
    outputs: list[Any]


class Rule:
    """An entry of `inputs` or `outputs` is a TensorSpec, a list of them or None. Answers nest alike."""

    def __init__(self, name: str, signature: SignatureFunction) -> None:
        self.name = name
        self._signature = signature

    def signature(self, shapes: Sequence[Shape | None], attrs: dict[str, Any]) -> Signature:
        try:
            return self._signature(*shapes, **attrs)
        except AxisError:
            raise
        except ShardwiseError as error:
            raise type(error)(f"{self.name}: {error}") from None
        except TypeError:
            try:
                inspect.signature(self._signature).bind(*shapes, **attrs)
            except TypeError as error:
                raise ArgumentError(f"{self.name}: {error}") from None
            raise

    def infer_forward(
        self, inputs: Sequence[Any], outputs: Sequence[Any] | None = None, **attrs: Any
    ) -> SpmdInfo:
        """From the inputs' layouts. `outputs` only supplies shapes, to rules that cannot infer them."""
        specs, mesh, signature = self._read(inputs, outputs, attrs)
        choice = solve(signature, mesh, specs, _output_dtypes(signature, specs))
        wanted, results = layouts(signature, mesh, choice)
        return SpmdInfo(_nest(wanted, inputs), results if outputs is None else _nest(results, outputs))

    def infer_backward(self, inputs: Sequence[Any], outputs: Sequence[Any], **attrs: Any) -> SpmdInfo:
        """From the outputs' layouts. The inputs only supply shapes."""
        _, mesh, signature = self._read(inputs, outputs, attrs)
        wanted, results = layouts(signature, mesh, solve_backward(signature, mesh, _flatten(outputs)))
        return SpmdInfo(_nest(wanted, inputs), _nest(results, outputs))

    def infer_grad(self, inputs: Sequence[Any], output_grads: Sequence[Any], **attrs: Any) -> SpmdInfo:
        """The gradient splits its work as the forward pass did, and further where `output_grads` allow."""
        specs, mesh, signature = self._read(inputs, output_grads, attrs)
        forward = solve(signature, mesh, specs, _output_dtypes(signature, specs))
        ready = layouts(signature, mesh, forward)[0]
        given = [
            spec.with_attr(attr.reduced()) if spec and attr else None
            for spec, attr in zip(specs, ready, strict=True)
        ]
        backward = gradient_signature(signature, specs)
        dtypes = [spec.dtype if spec else None for spec in specs] + [None] * len(signature.outputs)
        choice = solve(backward, mesh, given + _flatten(output_grads), dtypes, Choice(forward.splits))
        wanted, results = layouts(backward, mesh, choice)
        nested = _nest(wanted, inputs) + _nest(wanted[len(specs) :], output_grads)
        return SpmdInfo(nested, _nest(results, inputs))

    def _read(
        self, inputs: Sequence[Any], outputs: Sequence[Any] | None, attrs: dict[str, Any]
    ) -> tuple[list[TensorSpec | None], ProcessMesh, Signature]:
        specs, results = _flatten(inputs), _flatten(outputs or ())
        mesh = common_mesh(self.name, specs + results)
        shapes = tuple(spec and spec.shape for spec in results)
        if "output_shapes" in inspect.signature(self._signature).parameters:
            attrs = {**attrs, "output_shapes": shapes}
        signature = self.signature([spec.shape if spec else None for spec in specs], attrs)
        if outputs is not None and (
            len(shapes) != len(signature.shapes)
            or any(given not in (None, made) for given, made in zip(shapes, signature.shapes, strict=True))
        ):
            raise ShapeError(f"{self.name}: the outputs have shapes {signature.shapes}, but got {shapes}")
        return specs + [None] * (len(signature.inputs) - len(specs)), mesh, signature

    def __repr__(self) -> str:
        return f"<rule {self.name}>"


RULES: dict[str, Rule] = {}


def register_rule(
    name: str, signature: str | SignatureFunction | Rule, *, whole: str = "", **fields: Any
) -> Rule:
    """Add a rule from einsum notation (with `whole` and Signature's fields), or from a signature function."""
    if name in RULES:
        raise ArgumentError(f"a rule named {name!r} exists already; choose another name")
    if isinstance(signature, str):
        text = signature
        rule = Rule(name, lambda *shapes, **_: Signature.parse(text, shapes, whole=whole, **fields))
    elif whole or fields:
        raise ArgumentError(f"{name}: with a signature function, set `whole` and `linear` in the Signature")
    else:
        rule = signature if isinstance(signature, Rule) else Rule(name, signature)
    RULES[name] = rule
    return rule


def get_rule(name: str) -> Rule:
    """The rule of a built-in or user-defined op, or one that `register_rule` added."""
    if name not in RULES:
        close = " or ".join(map(repr, difflib.get_close_matches(name, RULES)))
        advice = f"did you mean {close}?" if close else "sw.rules.register_rule adds one"
        raise ArgumentError(f"there is no rule named {name!r}; {advice}")
    return RULES[name]


def common_mesh(name: str, specs: Sequence[TensorSpec | None]) -> ProcessMesh:
    meshes = list(dict.fromkeys(spec.mesh for spec in specs if spec is not None))
    if not meshes:
        raise ArgumentError(f"{name} needs at least one distributed tensor")
    if len(meshes) > 1:
        own = max(meshes, key=lambda mesh: mesh.is_own)
        if own.is_own and all((mesh.ranks, mesh.shape) == (own.ranks, own.shape) for mesh in meshes):
            return own
        raise LayoutError(
            f"{name}: the operands are on different meshes, {meshes[0]} and {meshes[1]}; "
            "move one with x.reshard(placements, mesh=...)"
        )
    return meshes[0]


def _output_dtypes(signature: Signature, specs: Sequence[TensorSpec | None]) -> list[np.dtype]:
    """A rule alone does not know its kernel's promotion; the widest input prices the outputs."""
    dtypes = [spec.dtype for spec in specs if spec is not None] or [np.dtype(np.float32)]
    return [max(dtypes, key=lambda dtype: (dtype.kind in "fcV", dtype.itemsize))] * len(signature.outputs)


def _flatten(entries: Sequence[Any]) -> list[TensorSpec | None]:
    if not isinstance(entries, list | tuple):
        raise ArgumentError(f"a rule takes a list of inputs and a list of outputs, not {entries!r}")
    flat: list[TensorSpec | None] = []
    for entry in entries:
        if isinstance(entry, list | tuple):
            flat += _flatten(entry)
        elif entry is None or isinstance(entry, TensorSpec):
            flat.append(entry)
        else:
            raise ArgumentError(f"a rule takes TensorSpecs, lists of them or None, not {entry!r}")
    return flat


def _nest(flat: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    def fill(entries: Sequence[Any], values: Iterator[Any]) -> list[Any]:
        return [fill(entry, values) if isinstance(entry, list | tuple) else next(values) for entry in entries]

    return fill(like, iter(flat))
