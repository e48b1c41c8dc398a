"""Layout completion: from a few annotations to a layout for every input and parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardwise.errors import DTypeError
from shardwise.graph.planning.axes import Axis, tied_axes
from shardwise.graph.planning.dry_run import DryRun, Layouts
from shardwise.graph.planning.layouts import Plan
from shardwise.graph.program import Program, Value
from shardwise.layout import DistAttr, PlacementsLike, as_attr
from shardwise.runtime.dispatch import reshard_op
from shardwise.runtime.tensor import DistTensor


def annotate(x: DistTensor, placements: PlacementsLike) -> DistTensor:
    """`x.reshard(placements)`, which also tells `sw.complete` to have `x` arrive that way."""
    if not isinstance(x, DistTensor):
        raise DTypeError(
            f"annotate takes a DistTensor, not {type(x).__name__}; use sw.shard_tensor for arrays"
        )
    return reshard_op(x, layout=as_attr(placements, x.mesh, x.ndim), cause="annotate")


def complete(fn: Callable[..., Any], *args: Any) -> Plan:
    """Layouts for the replicated tensors that `fn` uses, which follow from the annotations.

    Annotations are the tensors that are not replicated, and calls of `sw.annotate` inside `fn`.
    """
    run = DryRun(fn, args)
    given = {tensor: tensor._spec for tensor in run.tensors}
    # With every input replicated, the trace holds no reshard that only the missing layouts would cause.
    whole = {t: spec.with_attr(DistAttr.replicated(t.mesh, t.ndim)) for t, spec in given.items()}
    trace = run.trace(Layouts(whole))
    values = {tensor: value for tensor, value in trace.held.items() if tensor in given}
    annotated = {t for t in values if t.dist_attr is not DistAttr.replicated(t.mesh, t.ndim)}
    layouts = _Propagation(trace.program, {values[t]: given[t].gathered or given[t].attr for t in annotated})
    for tensor in values.keys() - annotated:
        given[tensor] = given[tensor].with_attr(layouts.layout(values[tensor]))
    return Plan(run, Layouts(given))


class _Propagation:
    """A split spreads along tied axes, forward and backward, and a value only ever gains splits."""

    def __init__(self, program: Program, annotations: dict[Value, DistAttr]) -> None:
        self.fixed = dict(annotations)
        self.splits: dict[Axis, tuple[int, ...]] = {}
        groups: list[list[Axis]] = []
        for node in program.nodes:
            cause = node.attrs["cause"] if node.is_reshard else None
            if cause in ("annotate", "reshard"):
                self.fixed[node.output] = node.output.spec.attr
            if cause == "annotate":
                self.fixed.setdefault(node.operands[0], node.output.spec.attr.reduced())
            elif cause != "reshard" and len({value.spec.mesh for value in node.inputs + node.results}) == 1:
                groups += tied_axes(node)
        for value, attr in self.fixed.items():
            self.splits.update(((value, axis), dims) for axis, dims in enumerate(attr.dims_mapping))
        while sum(map(self._spread, groups)) + sum(map(self._spread, reversed(groups))):
            pass

    def layout(self, value: Value) -> DistAttr:
        mapping = tuple(self.splits.get((value, axis), ()) for axis in range(value.spec.ndim))
        return DistAttr.of(value.spec.mesh, mapping)

    def _spread(self, group: list[Axis]) -> bool:
        dims = max((self.splits.get(axis, ()) for axis in group), key=len)
        gained = False
        for value, axis in group:
            old = self.splits.get((value, axis), ())
            refines = len(old) < len(dims) and dims[: len(old)] == old and value not in self.fixed
            if refines and set(dims[len(old) :]).isdisjoint(self.layout(value).sharded_dims):
                self.splits[value, axis], gained = dims, True
        return gained
