"""Writing Zarr arrays and HDF5 files. A chunk is compressed and stored whole, so it has one writer."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise.backend.devices import to_device
from shardwise.backend.dtypes import bfloat16
from shardwise.comm.execute import run_steps
from shardwise.comm.plan import Transfer, plan_transfer
from shardwise.comm.world import rank
from shardwise.errors import DTypeError
from shardwise.io.agreement import Job, PathLike
from shardwise.io.blocks import cuts_of, require_agreement
from shardwise.io.errors import FileError
from shardwise.io.pages import writers_of
from shardwise.io.staging import scratch_name
from shardwise.io.stored import publish, sync
from shardwise.io.writer import Writer
from shardwise.layout import Shape, box_slices
from shardwise.runtime.access import block_of, spec_of
from shardwise.runtime.moves import reduced
from shardwise.runtime.tensor import DistTensor


def save_zarr(path: PathLike, x: DistTensor, **options: Any) -> None:
    """Write a new Zarr array, atomically and without gathering. All ranks call it.

    `options`, such as `chunks`, go to `zarr.create_array`.
    """
    import zarr

    def create() -> Shape:
        array = zarr.create_array(staged, shape=x.shape, dtype=x.dtype, **options)
        return array.shards or array.chunks

    def write(where: tuple[slice, ...], block: Any) -> None:
        zarr.open_array(staged, mode="r+")[where] = block

    job = Job("save_zarr", path)
    _require_tensors(job, {"x": x})
    job.on_first(_require_new, job.path)
    with Writer(job, is_checkpoint=False, background=False) as writer:
        staged = writer.folder / scratch_name(writer.generation, "zarr")
        if part := _whole_chunks(x, job.on_first(create)):
            writer.do(write, *part)
        writer.commit(lambda: _switch(staged, writer.staging.path))


def save_hdf5(path: PathLike, tensors: Mapping[str, DistTensor], **options: Any) -> None:
    """Write an HDF5 file with a dataset for each name, atomically and without gathering. All ranks call it.

    `options`, such as `chunks` and `compression`, go to h5py's `create_dataset`.
    """
    import h5py

    def create() -> list[Shape | None]:
        with h5py.File(staged, "w") as file:
            return [file.create_dataset(n, x.shape, x.dtype, **options).chunks for n, x in tensors.items()]

    def write(name: str, where: tuple[slice, ...], block: Any) -> None:
        with h5py.File(staged, "r+") as file:
            file[name][where] = block

    job = Job("save_hdf5", path)
    _require_tensors(job, tensors)
    with Writer(job, is_checkpoint=False, background=False) as writer:
        staged = writer.folder / scratch_name(writer.generation, "hdf5")
        for (name, x), chunks in zip(tensors.items(), job.on_first(create), strict=True):
            part = _whole_chunks(x, chunks)
            # Unless HDF5 was built for MPI, a file takes one writer at a time.
            for member in writers_of(spec_of(x)):
                if part and member == rank():
                    writer.do(write, name, *part)
                job.agree()
        writer.commit(lambda: _switch(staged, writer.staging.path))


def _require_tensors(job: Job, tensors: Mapping[str, DistTensor]) -> None:
    def check() -> None:
        if not isinstance(tensors, Mapping):
            raise DTypeError(f"give the tensors by name, as in {{'x': x}}, not a {type(tensors).__name__}")
        for name, x in tensors.items():
            if not isinstance(x, DistTensor):
                raise DTypeError(f"{name!r} is a {type(x).__name__}; make it a tensor with sw.shard_tensor")
            if x.dtype == bfloat16:
                raise DTypeError(f"this format has no bfloat16; cast {name!r} to float32, or use sw.save")

    job.on_all(check)
    require_agreement(job, tensors)


def _require_new(path: Path) -> None:
    if path.exists():
        raise FileError("it exists, and a Zarr array cannot be replaced in one step; remove it first")


def _whole_chunks(x: DistTensor, chunks: Shape | None) -> tuple[tuple[slice, ...], Any] | None:
    """What this rank writes, and where, once each cut has moved to the nearest edge of a chunk."""
    x = reduced(x.detach(), "save")
    spec, block = spec_of(x), block_of(x)
    wanted = []
    for cuts, chunk in zip(cuts_of(spec), chunks or [1] * x.ndim, strict=True):
        edges = [min((cut + chunk // 2) // max(chunk, 1) * chunk, cuts[-1]) for cut in cuts[:-1]]
        wanted.append(tuple(map(range, edges, [*edges[1:], cuts[-1]])))
    block = run_steps(plan_transfer(Transfer(spec, spec.attr, wanted=tuple(wanted)), rank()), block, "save")
    if rank() not in writers_of(spec) or block is None or not block.size:
        return None
    places = (x.mesh.index(rank(), dims) for dims in spec.attr.dims_mapping)
    return box_slices(tuple(parts[at] for parts, at in zip(wanted, places, strict=True))), to_device(
        block, "cpu"
    )


def _switch(staged: Path, path: Path) -> None:
    for file in (*staged.rglob("*"), staged):
        sync(file)
    publish(staged, path)
