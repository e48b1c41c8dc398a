"""A layout for each tensor that a function uses."""

from __future__ import annotations

from functools import cached_property

from shardwise.comm.log import format_table
from shardwise.errors import ArgumentError
from shardwise.graph.planning.dry_run import DryRun, Specs, shapes_only
from shardwise.graph.planning.explanation import Explanation
from shardwise.graph.program import Value
from shardwise.graph.trees import mapped
from shardwise.layout import Placement, TensorSpec
from shardwise.runtime.mode import no_grad
from shardwise.runtime.moves import moved
from shardwise.runtime.tensor import DistTensor


class Plan:
    """`plan[tensor]` gives a tensor's placements, and `plan.args` has them in place of the arguments."""

    def __init__(self, run: DryRun, specs: Specs) -> None:
        self._run, self._specs = run, specs
        self.args = tuple(mapped(self.__getitem__, argument, DistTensor) for argument in run.args)

    def __getitem__(self, tensor: DistTensor) -> tuple[Placement, ...]:
        if not isinstance(tensor, DistTensor) or tensor not in self._specs:
            raise ArgumentError(f"the planned function does not use {tensor!r}")
        return self._specs[tensor].attr.placements

    @cached_property
    def explanation(self) -> Explanation:
        """What `sw.explain` would say once the plan is applied."""
        return Explanation(self._run.trace(self._specs))

    def apply(self) -> None:
        """Reshard the arguments, parameters and state in place, so that optimizers still refer to them."""
        for tensor, spec in self._specs.items():
            with shapes_only() if type(tensor._block) is Value else no_grad():
                _place(tensor, spec)

    def __str__(self) -> str:
        rows = [
            (self._run.names[tensor], str(list(spec.shape)), str(spec.attr), "yes" if spec.gathered else "")
            for tensor, spec in self._specs.items()
        ]
        return format_table(("tensor", "shape", "placements", "gathered for use"), rows)

    __repr__ = __str__


def _place(tensor: DistTensor, spec: TensorSpec) -> None:
    tensor._become(moved(tensor.detach(), spec.attr, "plan"))
    tensor._spec = spec
    if tensor._slot is not None and tensor._slot.node is None:
        tensor._slot.spec = spec
        tensor.grad = tensor.grad
