"""A layout for each tensor that a function uses."""

from __future__ import annotations

import dataclasses
import inspect
from functools import cached_property, partial
from typing import Any

from shardwise.comm.log import format_table
from shardwise.errors import ArgumentError
from shardwise.graph.planning.dry_run import DryRun, Layouts, shapes_only
from shardwise.graph.planning.explanation import Explanation
from shardwise.layout import Placement
from shardwise.runtime.access import relayout
from shardwise.runtime.mode import no_grad
from shardwise.runtime.moves import moved
from shardwise.runtime.storage import NO_DATA
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import mapped, walk


class Plan:
    """`plan[tensor]` gives a tensor's placements, and `plan.args` has them in place of the arguments."""

    def __init__(self, run: DryRun, layouts: Layouts) -> None:
        self._run, self._layouts, self._specs = run, layouts, layouts.specs
        self.args = tuple(
            mapped(self.__getitem__, argument, DistTensor, dataclasses.is_dataclass) for argument in run.args
        )

    def __getitem__(self, tensor: DistTensor) -> tuple[Placement, ...]:
        if not isinstance(tensor, DistTensor) or tensor not in self._specs:
            raise ArgumentError(f"the planned function does not use {tensor!r}")
        return self._specs[tensor].attr.placements

    @cached_property
    def explanation(self) -> Explanation:
        """What `sw.explain` would say once the plan is applied."""
        return Explanation(self._run.trace(self._layouts))

    def apply(self) -> None:
        """Reshard the arguments, parameters and state in place, so that optimizers still refer to them."""
        for tensor, spec in self._specs.items():
            has_data = getattr(tensor._block, "block", None) is not NO_DATA
            with no_grad() if has_data else shapes_only():
                relayout(tensor, moved(tensor.detach(), spec.attr, "plan"), spec.gathered)
        for module, placements in self._layouts.outputs.items():
            module._output_placements = placements

    def __str__(self) -> str:
        names = _names(self._run.fn) | {
            id(t): f"argument {i}" for i, t in enumerate(self._run.first.arguments)
        }
        rows = [
            (names.get(id(t), "state"), str(list(spec.shape)), str(spec.attr), "yes" if spec.gathered else "")
            for t, spec in self._specs.items()
        ]
        for module, placed in self._layouts.outputs.items():
            if placed:
                text = ", ".join(f"{dim}: {placement}" for dim, placement in placed.items())
                rows.append((f"{names.get(id(module), type(module).__name__)}:output", "", f"[{text}]", ""))
        return format_table(("tensor", "shape", "placements", "gathered for use"), rows)

    __repr__ = __str__


def _names(fn: Any) -> dict[int, str]:
    """Labels for the tensors and modules in the variables of a function, and in those and its optimizers."""
    fn = inspect.unwrap(fn)
    roots = {"args": fn.args} if isinstance(fn, partial) else {"self": getattr(fn, "__self__", fn)}
    if inspect.isfunction(fn):
        found = inspect.getclosurevars(fn)
        roots = {**found.globals, **found.nonlocals}

    def opens(node: Any) -> bool:
        return node is roots.get("self") is not None or hasattr(type(node), "zero_grad")

    paths = [(path, node) for path, node in walk(roots, opens) if isinstance(node, DistTensor) or opens(node)]
    # The first name without a private part wins.
    paths.sort(key=lambda entry: any(str(key).startswith("_") for key in entry[0]))
    return {id(tensor): ".".join(map(str, path)) for path, tensor in reversed(paths)}
