"""Reducing the gradients that `backward` left partial, and clipping them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shardwise.backend.dtypes import working_dtype
from shardwise.errors import ArgumentError, DTypeError
from shardwise.layout import DistAttr, ProcessMesh
from shardwise.ops.backward import as_sent
from shardwise.ops.buckets import Bucketer, reduced_together, shard_bytes
from shardwise.ops.creation import zeros
from shardwise.ops.elementwise.ufuncs import add_n, astype, ufunc_op
from shardwise.ops.nn.sparse import is_sparse, merged, scaled
from shardwise.ops.nn.updates import split_further, sum_of_squares
from shardwise.runtime.access import assign, leaf_slot_of, spec_of
from shardwise.runtime.mode import no_grad
from shardwise.runtime.moves import moved, reduced
from shardwise.runtime.tensor import DistTensor

Params = Iterable[DistTensor | tuple[str, DistTensor]] | Mapping[str, DistTensor]

# Below this, a message's latency outweighs the copy that packs it with others.
SMALL_BYTES = 256 * 1024


def entries(params: Any) -> list[Any]:
    return (
        [params]
        if isinstance(params, DistTensor)
        else list(params.items() if isinstance(params, Mapping) else params)
    )


def named(params: Params) -> dict[str, DistTensor]:
    """Each parameter once, under its name or position."""
    found: dict[int, tuple[str, DistTensor]] = {}
    for position, entry in enumerate(entries(params)):
        name, param = entry if isinstance(entry, tuple) and len(entry) == 2 else (position, entry)
        if not isinstance(param, DistTensor):
            raise DTypeError(
                f"parameter {name} is a {type(param).__name__}, not a DistTensor; "
                "make it with sw.shard_tensor(..., requires_grad=True)"
            )
        found.setdefault(id(param), (str(name), param))
    if len(by_name := dict(found.values())) < len(found):
        raise ArgumentError("two parameters have one name; put a prefix before each model's names")
    return by_name


def reduce_gradients(params: Iterable[DistTensor], cause: str, scatter: bool) -> None:
    """Leave no `.grad` partial. Small ones share a message.

    With `scatter`, each rank gets only a part of a large one, for a caller that works on the parts and
    gathers the result: that takes no more traffic than an allreduce.
    """
    small = Bucketer()
    for param in params:
        grad = param.grad
        if grad is None or not (attr := grad.dist_attr).partial:
            continue
        terms = as_sent(grad, leaf_slot_of(param))
        if shard_bytes(spec_of(grad)) >= SMALL_BYTES and grad.ndim:
            dims = tuple(attr.partial) if scatter else ()
            assign(
                grad, astype(moved(terms, split_further(attr.reduced(), grad.shape, dims), cause), grad.dtype)
            )
        else:
            small.add((grad, terms), spec_of(terms))
    for bucket in small.buckets:
        grads, sent = zip(*bucket.members, strict=True)
        for grad, total in zip(grads, reduced_together(sent, cause), strict=True):
            assign(grad, astype(total, grad.dtype))


def clip_grad_norm(params: Params, max_norm: float) -> DistTensor:
    """Scale all gradients alike, so that their joint 2-norm is at most `max_norm`.

    Returns the norm before scaling, as a 0-D tensor on every rank that holds a gradient.
    """
    if not isinstance(max_norm, DistTensor) and not max_norm >= 0:
        raise ArgumentError(f"max_norm must not be negative, but is {max_norm!r}")
    given = list(named(params).values())
    if not given:
        raise ArgumentError("clip_grad_norm got no parameters; was a generator of them used up already?")
    params = [param for param in given if param.grad is not None]
    if not params:
        return zeros((), given[0].mesh, dtype=working_dtype(given[0].dtype), device=given[0].device)
    with no_grad():
        reduce_gradients(params, "clip_grad_norm", scatter=True)
        grads = [param.grad for param in params]
        norm: Any = np.sqrt(_total([sum_of_squares(merged(g)[1] if is_sparse(g) else g) for g in grads]))
        scale = np.minimum(max_norm / (norm + 1e-6), 1.0)
        scales: dict[Any, DistTensor] = {}
        for param, grad in zip(params, grads, strict=True):
            key = (grad.mesh, working_dtype(grad.dtype), grad.device)
            if key not in scales:
                here = moved(scale, DistAttr.replicated(grad.mesh, 0), "clip_grad_norm")
                scales[key] = astype(here, key[1]).to(grad.device)
            if is_sparse(grad):
                param.grad = scaled(grad, scales[key])
            else:
                assign(grad, astype(ufunc_op(np.multiply)(grad, scales[key], donate=(0,)), grad.dtype))
        return astype(norm, np.result_type(*(key[1] for key in scales)))


def _total(terms: list[DistTensor]) -> DistTensor:
    """The sum of scalars on any meshes, on all of their ranks, with one reduction for each mesh."""
    groups: dict[ProcessMesh, dict[DistAttr, list[DistTensor]]] = {}
    device = terms[0].device
    for term in terms:
        on_device = term if term.device == device else term.to(device)
        groups.setdefault(term.mesh, {}).setdefault(term.dist_attr, []).append(on_device)
    totals = []
    for mesh, by_layout in groups.items():
        owed = DistAttr.replicated(mesh, 0).with_partial({dim for attr in by_layout for dim in attr.partial})
        parts = [moved(add_n(alike), owed, "clip_grad_norm") for alike in by_layout.values()]
        totals.append(reduced(add_n(parts), "clip_grad_norm"))
    if len(totals) == 1:
        return totals[0]
    everywhere = ProcessMesh(sorted({rank for mesh in groups for rank in mesh.ranks}))
    return add_n([moved(total, DistAttr.replicated(everywhere, 0), "clip_grad_norm") for total in totals])
