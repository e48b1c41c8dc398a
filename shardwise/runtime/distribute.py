"""From plain arrays to DistTensors."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, device_of, module_for, to_device
from shardwise.backend.dtypes import as_dtype, is_inexact
from shardwise.comm.execute import in_c_order, run_steps
from shardwise.comm.plan import Transfer, plan_transfer
from shardwise.comm.tiling import Parts
from shardwise.comm.world import init_mesh, rank, require_in_world, world, world_size
from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.layout import (
    DistAttr,
    PlacementsLike,
    ProcessMesh,
    Shape,
    TensorSpec,
    as_attr,
    as_shape,
    box_slices,
)
from shardwise.runtime.interpreter import EAGER
from shardwise.runtime.local_reads import check_local_reads
from shardwise.runtime.mode import mode, require_values, switched
from shardwise.runtime.moves import moved
from shardwise.runtime.operands import NO_MASKS, check_declared_replicas
from shardwise.runtime.origins import sending_from
from shardwise.runtime.per_rank import joined, rebalanced_from, require_per_rank
from shardwise.runtime.storage import block_of
from shardwise.runtime.stored_arrays import stored_variable
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.wrappers import Wrapper

_DESCRIPTION_BYTES = 256


def shard_tensor(
    array: Any,
    mesh: ProcessMesh,
    placements: PlacementsLike = None,
    *,
    requires_grad: bool = False,
    src: int | None = None,
    device: str | None = None,
) -> DistTensor:
    """Spread a whole array over a mesh.

    With `src=None` every rank passes the same array and nothing is sent. With `src=r` only rank r has it,
    and every rank of the world makes the call. Of an h5py, Zarr or netCDF variable or a memmap, a rank
    reads only its own part.
    """
    if isinstance(array, DistTensor):
        raise DTypeError("this is a DistTensor already; change its layout with x.reshard(placements)")
    if isinstance(array, Wrapper) and not isinstance(array, np.ndarray):
        tensor = array._read().detach().reshard(placements, mesh)
        tensor = tensor.to(device or tensor.device)
    elif src is not None:
        tensor = _from_one_rank(array, mesh, placements, src, device)
    else:
        variable = stored_variable(array)
        array = variable or _as_array(array)
        layout, device = as_attr(placements, mesh, array.ndim), device or device_of(array)
        module_for(device)
        spec = TensorSpec(array.shape, layout.reduced(), as_dtype(array.dtype), device)
        if mode.interpreter.has_values:
            require_in_world(mesh)
        if variable is None:
            check_declared_replicas(array, DistAttr.replicated(mesh, 0), "the array passed to shard_tensor")

        def own_part(_: bool) -> Array:
            return to_device(
                buffers.copy(array[(*box_slices(spec.box(rank())), ...)], spec.dtype), spec.device
            )

        tensor = DistTensor(mode.interpreter.constant(spec, own_part), spec)
        if variable is not None and mode.interpreter.has_values:
            variable.require_no_gaps(mesh)
        tensor = moved(tensor, layout, "shard_tensor")
    tensor.requires_grad = requires_grad
    return tensor


def _from_one_rank(
    array: Any, mesh: ProcessMesh, placements: PlacementsLike, src: int, device: str | None
) -> DistTensor:
    require_values("shard_tensor with src")
    if not isinstance(src, int | np.integer) or not 0 <= src < world_size():
        raise ArgumentError(f"src={src!r} is not a rank of this job, which has {world_size()}")
    block = _as_array(array) if rank() == src and array is not None else None
    (described,) = _descriptions(block, ProcessMesh([src]))
    if described is None:
        raise ArgumentError(f"rank {src} is the source, but passed None; it must pass the array")
    shape, dtype, device = described[0], as_dtype(described[1]), device or described[2]
    layout = as_attr(placements, mesh, len(shape))
    if block is not None:
        block = to_device(buffers.contiguous(block, dtype), device)
    origin = TensorSpec(shape, DistAttr.replicated(ProcessMesh([src]), len(shape)), dtype, device)
    with switched(interpreter=EAGER):
        tensor = moved(DistTensor(block, origin), layout, "shard_tensor")
    if block is not None and tensor._block is not None and not buffers.is_exclusive([tensor._block], 0, 1):
        tensor._block = buffers.copy(tensor._block)
    return tensor


def from_local(
    local: Any,
    mesh: ProcessMesh,
    placements: PlacementsLike = None,
    *,
    shape: Any = None,
    requires_grad: bool = False,
) -> DistTensor:
    """Join the blocks that ranks already hold: arrays, or per-rank tensors, which gradients then reach.

    With `shape`, nothing is sent and the tensor takes the array over. Without it, blocks may have any
    lengths along sharded axes, and are rebalanced; every rank of the world then makes the call.
    """
    if type(mesh) is not ProcessMesh:
        as_attr(None, mesh, 0)
    if isinstance(local, DistTensor):
        tensor = _from_per_rank(local, mesh, placements, shape)
        tensor.requires_grad |= requires_grad
        return tensor
    if shape is None or not mode.interpreter.has_values:
        require_values("from_local")
    require_in_world(mesh)
    block = local if local is None or type(local) is np.ndarray else _as_array(local)
    if block is not None and not block.dtype.isnative:
        block = block.astype(as_dtype(block.dtype))
    if shape is None:
        tensor, _ = _rebalanced(block, mesh, placements)
    else:
        shape = as_shape(shape)
        if block is None:
            raise ArgumentError(
                "from_local with a shape needs an array on every rank; outside the mesh, pass an empty one "
                "of the same dtype"
            )
        layout = as_attr(placements, mesh, len(shape))
        spec, own, is_replica = _declared(shape, layout, block.dtype, device_of(block))
        if block.shape != own:
            _require_block_shape(block.shape, spec, rank())
        taken = in_c_order(block) if is_replica else block
        storage = mode.interpreter.constant(
            spec, lambda must_copy: buffers.copy(block) if must_copy and taken is block else taken
        )
        tensor = DistTensor(storage, spec)
    check_declared_replicas(tensor._block, tensor._spec.attr, "the block passed to from_local")
    if mode.local_reads and mode.records_grad and block is not None and is_inexact(tensor.dtype):
        check_local_reads(block.shape, requires_grad)
    if requires_grad:
        tensor.requires_grad = True
    return tensor


def _require_block_shape(shape: Shape, spec: TensorSpec, member: int) -> None:
    if member in spec.mesh and shape != spec.local_shape(member):
        error = ShapeError(
            f"rank {member} holds a block of shape {spec.local_shape(member)} of {spec}, but passed "
            f"{shape}; leave out `shape` to have blocks of any lengths rebalanced"
        )
        if mode.interpreter.has_values:
            world().watch.fail_attempt(str(spec).encode(), spec.mesh.ranks, error)
        raise error


def _from_per_rank(mine: DistTensor, mesh: ProcessMesh, placements: PlacementsLike, shape: Any) -> DistTensor:
    require_per_rank(mine, mesh, "from_local")
    if shape is None:
        require_values("from_local without a shape")
        require_in_world(mesh)
        with sending_from([mine]):
            tensor, held = _rebalanced(block_of(mine), mesh, placements)
        tensor = rebalanced_from(tensor, mine, held)
    else:
        shape = as_shape(shape)
        spec = TensorSpec(shape, as_attr(placements, mesh, len(shape)), mine.dtype, mine.device)
        _require_block_shape(mine.shape, spec, mine.mesh.ranks[0])
        tensor = joined(mine, spec)
    check_declared_replicas(tensor._block, tensor._spec.attr, "the block passed to from_local")
    return tensor


@lru_cache(maxsize=1024)
def _declared(shape: Shape, layout: DistAttr, dtype: Any, device: str) -> tuple[TensorSpec, Any, bool]:
    """The spec, the shape of this rank's block if it has one, and whether other ranks hold the same."""
    spec = TensorSpec(shape, layout, as_dtype(dtype), device)
    if rank() not in layout.mesh:
        return spec, None, False
    return spec, spec.local_shape(rank()), layout.has_replicas


def _rebalanced(
    block: Array | None, mesh: ProcessMesh, placements: PlacementsLike
) -> tuple[DistTensor, Parts]:
    """The tensor, and where the ranks' blocks lay in it."""
    described = dict(zip(mesh.ranks, _descriptions(block, mesh), strict=True))
    kinds = {found and (len(found[0]), *found[1:]) for found in described.values()}
    if len(kinds) > 1 or None in kinds:
        raise ShapeError(
            f"from_local: blocks need one dtype, device and number of axes; by rank they are {described}"
        )
    first, dtype, device = described[mesh.ranks[0]]
    layout = as_attr(placements, mesh, len(first))
    held = []
    for axis, dims in enumerate(layout.dims_mapping):
        lengths: dict[int, int] = {}
        for member, (shape, _, _) in described.items():
            if lengths.setdefault(mesh.index(member, dims), shape[axis]) != shape[axis]:
                shapes = {member: tuple(found[0]) for member, found in described.items()}
                raise ShapeError(
                    f"from_local: under {layout}, the blocks do not line up on axis {axis}: {shapes}"
                )
        ends = np.cumsum([0, *(lengths[index] for index in sorted(lengths))]).tolist()
        held.append(tuple(map(range, ends, ends[1:])))
    spec = TensorSpec([axis[-1].stop for axis in held], layout, as_dtype(dtype), device)
    if rank() not in mesh:
        return DistTensor(None, spec), tuple(held)
    steps = plan_transfer(Transfer(spec, layout, held=tuple(held)), rank())
    blocks = [run_steps(steps, block, "from_local")]
    block = in_c_order(blocks[0]) if buffers.is_exclusive(blocks, 0) else buffers.copy(blocks[0])
    return DistTensor(block, spec), tuple(held)


def _descriptions(block: Array | None, mesh: ProcessMesh) -> list[Any]:
    """The shape, dtype and device of the block on each rank of the mesh, told to the whole world."""
    facts = None if block is None else (block.shape, block.dtype.name, device_of(block))
    text = json.dumps(facts, separators=(",", ":")).encode().ljust(_DESCRIPTION_BYTES)
    rows = DistAttr(mesh, [list(range(mesh.ndim)), -1])
    spec = TensorSpec((mesh.size(), _DESCRIPTION_BYTES), rows, np.uint8)
    mine = np.frombuffer(text, np.uint8)[None] if rank() in mesh else None
    steps = plan_transfer(Transfer(spec, DistAttr.replicated(init_mesh(), 2)), rank())
    table = run_steps(steps, mine, None)
    assert table is not None
    return [json.loads(row.tobytes()) for row in table]


def _as_array(value: Any) -> Array:
    if device_of(value) != "cpu":
        return value
    if variable := stored_variable(value):
        return variable.whole()
    if isinstance(value, np.ma.MaskedArray):
        raise DTypeError(NO_MASKS)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ShapeError(
            f"cannot make one array of this; pad rows of varying length first ({error})"
        ) from None
