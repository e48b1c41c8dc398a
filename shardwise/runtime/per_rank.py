"""The user's own code for each rank: tensors on a mesh of one rank, and the ways to, from and between them.

A per-rank tensor is a variable of its own on each rank, and `backward` differentiates the sum over ranks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module, device_of, module_for
from shardwise.comm.execute import in_c_order, run_steps
from shardwise.comm.plan import Transfer, plan_transfer
from shardwise.comm.routing import COUNT_BYTES, Router, spans_of
from shardwise.comm.tiling import Parts
from shardwise.comm.world import has_started, rank, require_in_world
from shardwise.errors import ArgumentError, LayoutError, UsageError
from shardwise.layout import DistAttr, ProcessMesh, TensorSpec, as_attr
from shardwise.layout.mesh import own_mesh
from shardwise.rules import Signature
from shardwise.runtime.call import Call
from shardwise.runtime.cost import DENSE_VIEW
from shardwise.runtime.dispatch import Function, unchanged
from shardwise.runtime.mode import mode, require_values, switched
from shardwise.runtime.moves import moved
from shardwise.runtime.op import like_first
from shardwise.runtime.operands import replicated
from shardwise.runtime.origins import sending_from
from shardwise.runtime.routing import Routing
from shardwise.runtime.storage import block_of
from shardwise.runtime.tape import Slot, TapeEntry
from shardwise.runtime.tensor import DistTensor


def _own_mesh(mesh: ProcessMesh) -> ProcessMesh:
    """A plan that is made without MPI is that of the mesh's first rank."""
    return own_mesh(rank() if mode.interpreter.has_values or has_started() else mesh.ranks[0])


def require_per_rank(x: DistTensor, mesh: ProcessMesh, name: str) -> None:
    if x.mesh.ranks != _own_mesh(mesh).ranks:
        raise LayoutError(
            f"{name} takes this rank's own array, or a tensor on a mesh of this rank alone, as x.to_local() "
            f"gives; this one is on {x.mesh}"
        )


class _Relabel(Function):
    """The same block, as a tensor of another spec."""

    def make_call(self, operands: Sequence[Any], layout: DistAttr | None, attrs: dict[str, Any]) -> Call:
        (given,) = operands
        return Call(self, attrs, (given,), (given,), (), (attrs["spec"],))


def _relabelled(block: Array | None, *, spec: TensorSpec) -> Array:
    if block is None:
        return module_for(spec.device).zeros(spec.shape, spec.dtype)
    return in_c_order(block) if spec.attr.has_replicas else block


def _replica_dims(attr: DistAttr, name: str) -> list[int]:
    if attr.reduction not in (None, "sum"):
        raise UsageError(f"{name} has no gradient for terms of a {attr.reduction}; use a partial sum")
    return [dim for dim in range(attr.mesh.ndim) if dim not in (*attr.sharded_dims, *attr.partial)]


def _divided(g: DistTensor, count: int) -> DistTensor:
    return g if count == 1 else g / count


def _like(spec: TensorSpec, g: DistTensor, attr: DistAttr | None = None) -> TensorSpec:
    return TensorSpec(spec.shape, attr or spec.attr, g.dtype, g.device)


def _to_local_gradient(g: DistTensor, _: Any, x: TensorSpec, spec: TensorSpec) -> tuple[DistTensor]:
    """Replicas were used apart, so their gradients add up. Terms should agree, and get the mean."""
    owed = x.attr.with_partial([*_replica_dims(x.attr, "to_local"), *x.attr.partial])
    return (_from_local(_divided(g, x.mesh.count(x.attr.partial)), spec=_like(x, g, owed)),)


def _from_local_gradient(g: DistTensor, _: Any, mine: TensorSpec, spec: TensorSpec) -> tuple[DistTensor]:
    """Replicas are copies of one value, and share its gradient."""
    count = spec.mesh.count(_replica_dims(spec.attr, "from_local"))
    return (_divided(_to_local(moved(g, spec.attr.reduced(), "from_local"), spec=_like(mine, g)), count),)


_OPTIONS: dict[str, Any] = {"saves": (), "dtype": like_first, "raises": True, "cost": DENSE_VIEW}
_to_local = _Relabel("to_local", unchanged, _relabelled, gradient=_to_local_gradient, **_OPTIONS)
_from_local = _Relabel("from_local", unchanged, _relabelled, gradient=_from_local_gradient, **_OPTIONS)


def to_local(x: DistTensor) -> DistTensor:
    """This rank's block, as a tensor on a mesh of this rank alone; an empty one outside the mesh."""
    own = _own_mesh(x.mesh)
    shape = x._spec.local_shape(own.ranks[0]) if own.ranks[0] in x.mesh else (0,) * max(x.ndim, 1)
    return _to_local(x, spec=TensorSpec(shape, DistAttr.replicated(own, len(shape)), x.dtype, x.device))


def joined(mine: DistTensor, spec: TensorSpec) -> DistTensor:
    """The tensor of `spec` whose block here is the per-rank tensor."""
    return _from_local(mine, spec=spec)


def rebalanced_from(result: DistTensor, mine: DistTensor, held: Parts) -> DistTensor:
    """`result`, made of blocks that lay at `held`, with a gradient that leads back to this rank's."""
    spec, source = result._spec, mine._spec

    def gradient(g: DistTensor) -> DistTensor:
        count = spec.mesh.count(_replica_dims(spec.attr, "from_local"))
        g = moved(g, spec.attr.reduced(), "from_local")
        require_values("the gradient of from_local")
        with sending_from([g]):
            steps = plan_transfer(Transfer(g._spec, g.dist_attr, wanted=held), rank())
            block = run_steps(steps, block_of(g), "from_local")
        return _divided(DistTensor(_relabelled(block, spec=_like(source, g)), _like(source, g)), count)

    return _with_gradient(result, "from_local", mine, gradient)


def _with_gradient(result: DistTensor, name: str, source: DistTensor, gradient: Any) -> DistTensor:
    """Note that `gradient` leads from that of `result` to that of `source`."""
    if mode.records_grad and source.requires_grad:
        entry = TapeEntry(name, lambda given: [gradient(given[0])], [source._slot], (result._spec,))
        result._slot = Slot(result._spec, entry)
    return result


def _exchange_routing(
    rows: TensorSpec, counts: TensorSpec, *, layout: Any, mesh: ProcessMesh, dims: Any
) -> Routing:
    return Routing(
        [rows.attr, counts.attr],
        [rows.attr, counts.attr],
        dims,
        [rows.nbytes / mesh.count(dims) + COUNT_BYTES],
        mesh,
    )


def _checked_counts(counts: Array, rows: Array, size: int) -> list[int]:
    sent = counts.tolist()
    if (
        counts.dtype.kind not in "iu"
        or counts.shape != (size,)
        or min(sent) < 0
        or (sum(sent),) != rows.shape[:1]
    ):
        raise ArgumentError(
            f"all_to_all takes a count for each of the {size} ranks, none negative, that add up to the "
            f"number of rows; rank {rank()} passed {sent} for shape {rows.shape}"
        )
    return sent


def _exchange(rows: Array, counts: Array, *, mesh: ProcessMesh, dims: tuple[int, ...]) -> tuple[Array, Array]:
    router = Router(mesh, dims, rank(), "all_to_all", f"all_to_all over dims {dims}", ArgumentError)
    with router.checking():
        sent = _checked_counts(counts, rows, router.size)
    (arrived,), received = router.send([rows], spans_of(sent))
    return arrived, array_module(rows).asarray(received, np.int64)


def _exchange_signature(rows: Any, counts: Any, **_: Any) -> Signature:
    whole = ((None,) * len(rows), (None,) * len(counts))
    return Signature(whole, whole, (rows, counts))


_all_to_all = Function(
    "all_to_all",
    _exchange_signature,
    _exchange,
    routing=_exchange_routing,
    ragged=True,
    dtype=lambda rows, *_, **__: (rows.dtype, np.dtype(np.int64)),
)


def all_to_all(
    rows: Any, counts: Any, mesh: ProcessMesh, dim: int | str | None = None
) -> tuple[DistTensor, DistTensor]:
    """Send the next `counts[i]` rows to the i-th rank along `dim`, or of the whole mesh. Differentiable.

    All are per-rank tensors or plain arrays. Returns the rows that arrive, in the order of their senders, and
    how many each sent; passing those back returns every row to its place.
    """
    as_attr(None, mesh, 0)
    dims, own = tuple(range(mesh.ndim)) if dim is None else (mesh.dim(dim),), _own_mesh(mesh)
    if mode.interpreter.has_values:
        require_in_world(mesh)
    mesh.position(own.ranks[0])
    rows = rows if isinstance(rows, DistTensor) else replicated(rows, own, device_of(rows))
    require_per_rank(rows, mesh, "all_to_all")
    if isinstance(counts, DistTensor):
        require_per_rank(counts, mesh, "all_to_all")
        counts = counts.to(rows.device)
    else:
        counts = replicated(counts, rows.mesh, rows.device)
    with switched(records_grad=False, implicit_comm=True):
        arrived, received = _all_to_all(rows, counts, mesh=mesh, dims=dims)
    if mode.interpreter.has_values:
        arrived._spec = TensorSpec(arrived._block.shape, arrived.dist_attr, arrived.dtype, arrived.device)
    back = received.detach()
    return _with_gradient(arrived, "all_to_all", rows, lambda g: all_to_all(g, back, mesh, dim)[0]), received
