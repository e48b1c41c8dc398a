"""Spreading a model over a mesh: a table of placements, full sharding, and how gradients travel."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from shardwise.backend.dtypes import as_dtype, is_float
from shardwise.errors import ArgumentError, DTypeError, LayoutError
from shardwise.layout import DistAttr, PlacementsLike, ProcessMesh, as_attr
from shardwise.nn.module import Module, members, overlaid, tensors_of
from shardwise.ops.nn.updates import split_further
from shardwise.runtime.access import leaf_slot_of, relayout, spec_of, stored
from shardwise.runtime.mode import before_change
from shardwise.runtime.moves import moved
from shardwise.runtime.tensor import DistTensor

Model = TypeVar("Model")


def parallelize(module: Model, table: Mapping[str, PlacementsLike | ProcessMesh]) -> Model:
    """Lay out a module's tensors, in place, by patterns for their names: {"*.up.weight": {"tp": Shard(1)}}.

    Entries apply in order, and a dict of placements changes only the mesh dims that it names. A mesh in place
    of placements moves the tensors there. "NAME:input" and "NAME:output" reshard the first argument and the
    result of the modules NAME on every call. A pattern that matches nothing is an error.
    """
    names: dict[str, Any] = {}
    owned = set(map(id, tensors_of(module).values()))
    for name, value in members(module):
        if isinstance(value, Module):
            names[f"{name}:input"] = names[f"{name}:output"] = value
        elif id(value) in owned:
            names[name] = value
    layouts: dict[int, tuple[DistTensor, DistAttr]] = {}
    hooks = []
    for pattern, placements in table.items():
        matches = [n for n in names if (":" in n) == (":" in pattern) and fnmatchcase(n, pattern)]
        if not matches:
            close = difflib.get_close_matches(pattern, names, cutoff=0)
            raise ArgumentError(f"the pattern {pattern!r} matches nothing; the closest names are {close}")
        for name in matches:
            target = names[name]
            if isinstance(target, Module):
                hooks.append((target, f"_{name.rpartition(':')[2]}_placements", placements))
                continue
            if spec_of(target).gathered is not None:
                raise LayoutError(f"{name} is fully sharded already; call parallelize before fully_shard")
            attr = layouts.get(id(target), (target, target.dist_attr))[1]
            try:
                layouts[id(target)] = target, _placed(attr, placements)
            except LayoutError as error:
                raise LayoutError(f"the pattern {pattern!r} does not fit {name}: {error}") from None
    for tensor, attr in layouts.values():
        relayout(tensor, moved(stored(tensor), attr, "parallelize"), None)
    for hook in hooks:
        setattr(*hook)
    return module


def _placed(attr: DistAttr, placements: PlacementsLike | ProcessMesh) -> DistAttr:
    return on_mesh(attr, placements) if isinstance(placements, ProcessMesh) else overlaid(attr, placements)


def on_mesh(attr: DistAttr, mesh: ProcessMesh) -> DistAttr:
    """The same shards on the dims of `mesh` that have the same names, with no reduction owed."""
    if attr.mesh == mesh:
        return attr.reduced()
    pairs = zip(attr.mesh.dim_names, attr.reduced().placements, strict=True)
    return as_attr({name: placement for name, placement in pairs if name in mesh.dim_names}, mesh, attr.ndim)


def fully_shard(module: Model, dim: str | int = "dp") -> Model:
    """Keep 1/n of every parameter, and so of its gradient and optimizer state, on each rank along `dim`.

    An op that reads a parameter, frozen or not, gathers it and drops it again. Parameters that `dim` shards
    already, and 0-D ones, stay as they are. Works in place, on a Module or on a list or dict of tensors.
    """
    params = [tensor for tensor in tensors_of(module).values() if leaf_slot_of(tensor)]
    if not params:
        raise ArgumentError(
            f"this {type(module).__name__} has no parameters; fully_shard takes a sw.nn.Module, list or dict "
            "that holds tensors made with requires_grad=True"
        )
    for param, index in [(param, param.mesh.dim(dim)) for param in params]:
        attr = param.dist_attr.reduced()
        if param.ndim and index not in attr.sharded_dims:
            parts = moved(stored(param), split_further(attr, param.shape, (index,)), "fully_shard")
            relayout(param, parts, spec_of(param).gathered or attr)
    return module


def reduce_gradients_as(module: Model, dtype: Any) -> Model:
    """Round each rank's term of every parameter's gradient to `dtype` before the ranks add them up.

    With `sw.bfloat16` that halves the traffic of float32 gradients. `.grad` keeps its dtype. None undoes it.
    """
    if dtype is not None and not is_float(dtype := as_dtype(dtype)):
        raise DTypeError(f"gradients are reduced as floating-point numbers, not as {dtype}")
    slots = [slot for tensor in tensors_of(module).values() if (slot := leaf_slot_of(tensor))]
    if not slots:
        raise ArgumentError(f"this {type(module).__name__} has no parameters; pass a Module, list or dict")
    for slot in slots:
        before_change(slot)
        slot.reduce_dtype = dtype
    return module
