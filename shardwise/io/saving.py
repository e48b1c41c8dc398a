"""Writing a checkpoint. New shards go beside the old ones, and replacing the index switches between them."""

from __future__ import annotations

import json
import math
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np

from shardwise.backend.devices import device_of
from shardwise.comm.world import rank, world_size
from shardwise.io import tree
from shardwise.io.agreement import Job, PathLike, first_said
from shardwise.io.blocks import cuts_of, replicas_of, require_agreement
from shardwise.io.errors import FileError
from shardwise.io.index import FORMAT, INDEX, VERSION, Entry, shard_name, stored_form
from shardwise.io.safetensors import SUFFIX, Header, dtype_code
from shardwise.io.single_file import write_file
from shardwise.io.sources import STATE_KEY
from shardwise.io.stored import checksums, checksums_length, host_bytes, replace_file, sync, write_at
from shardwise.io.writer import PendingSave, Writer
from shardwise.layout import ProcessMesh, TensorSpec
from shardwise.runtime.access import block_of, spec_of
from shardwise.runtime.moves import reduced
from shardwise.runtime.operands import replicated
from shardwise.runtime.tensor import DistTensor


@overload
def save(path: PathLike, state: Mapping[Any, Any], *, background: Literal[True]) -> PendingSave: ...
@overload
def save(path: PathLike, state: Mapping[Any, Any], *, background: bool = False) -> PendingSave | None: ...
def save(path: PathLike, state: Mapping[Any, Any], *, background: bool = False) -> PendingSave | None:
    """Write a nested dict of tensors and plain values, atomically. All ranks call it.

    The result is a checkpoint folder or, if `path` ends in .safetensors, one file for other tools.
    With `background`, it returns once the state is copied; the result's `wait()` returns once that is saved.
    """
    job = Job("save", path)
    encoded, leaves = job.on_all(tree.encode, state)
    arrays = {name: leaf for name, leaf in leaves.items() if not isinstance(leaf, DistTensor)}
    tensors = leaves | {
        name: replicated(array, ProcessMesh([0]), device_of(array), copy=False)
        for name, array in arrays.items()
    }
    require_agreement(job, tensors, f"the path {job.path}{' and background=True' if background else ''}")
    encoded = _first_ranks(encoded, arrays)
    write = _export if job.path.suffix == SUFFIX else _write_checkpoint
    return write(job, encoded, tensors, background)


def _first_ranks(encoded: Any, arrays: dict[str, Any]) -> Any:
    """Rank 0's plain values. A clock reading that differs between ranks must not cost the checkpoint."""
    own = [encoded, [zlib.crc32(host_bytes(array[...]).data) for array in arrays.values()]]
    first = first_said(own)
    if other := first_said(rank() if json.dumps(first) != json.dumps(own) else None):
        warnings.warn(
            f"sw.save keeps rank 0's plain values and arrays, and those of rank {other} differ; "
            "put a value that belongs to each rank in a sharded tensor",
            stacklevel=3,
        )
    return first[0]


def _export(job: Job, encoded: Any, tensors: dict[str, DistTensor], background: bool) -> PendingSave | None:
    # transformers asks for the name of a framework; the bytes are the same in all of them.
    metadata = {"format": "pt"}
    if encoded != {"dict": {name: {"tensor": name} for name in tensors}}:
        metadata[STATE_KEY] = json.dumps(encoded)
    header = job.on_all(Header.plan, job.path, {n: (x.shape, x.dtype) for n, x in tensors.items()}, metadata)
    return write_file(
        job, bytes(header), [(header.array(n).offset, x) for n, x in tensors.items()], background
    )


def _write_checkpoint(
    job: Job, encoded: Any, tensors: dict[str, DistTensor], background: bool
) -> PendingSave | None:
    entries, writers = job.on_all(_assign, tensors)
    with Writer(job, is_checkpoint=True, background=background) as writer:
        files = [shard_name(writer.generation, member) for member in writers]
        number = writers.index(rank()) if rank() in writers else -1
        own = {e.key: spec_of(tensors[e.key]) for e in entries.values() if number in e.shards}
        shard = job.attempt(_Shard, writer.folder / files[number], own) if own else None
        for key in dict.fromkeys(entry.key for entry in entries.values()):
            block = block_of(reduced(tensors[key].detach(), "save"))
            if shard and key in own:
                writer.do(shard.add, key, writer.bytes_of(block))
        if shard:
            writer.do(shard.finish)
        return writer.commit(lambda: _switch(writer, files, encoded, entries))


def _assign(tensors: dict[str, DistTensor]) -> tuple[dict[str, Entry], list[int]]:
    """Give each block to one of its replicas, evening out the bytes. Also lists the ranks that write."""
    loads = np.zeros(world_size(), np.int64)
    by_identity: dict[int, Entry] = {}
    for name, tensor in tensors.items():
        if id(tensor) in by_identity:
            continue
        dtype_code(name, stored_form((), tensor.dtype)[1])
        cuts = cuts_of(spec_of(tensor))
        sizes = np.ravel(math.prod(np.ix_(*map(np.diff, cuts)))) * tensor.itemsize
        replicas = replicas_of(tensor.mesh, tensor.dist_attr.sharded_dims)
        chosen = replicas[loads[replicas].max(axis=1).argmin()]
        loads[chosen] += sizes
        owners = [int(owner) if size else None for owner, size in zip(chosen, sizes, strict=True)]
        by_identity[id(tensor)] = Entry(name, tensor.dtype, cuts, owners)
    writers = np.flatnonzero(loads).tolist()
    numbers: dict[int | None, int] = {writer: number for number, writer in enumerate(writers)}
    entries = {name: by_identity[id(tensor)] for name, tensor in tensors.items()}
    return {name: replace(e, shards=list(map(numbers.get, e.shards))) for name, e in entries.items()}, writers


class _Shard:
    """This rank's file. The header holds the checksums, so it is written last."""

    def __init__(self, path: Path, specs: dict[str, TensorSpec]) -> None:
        forms = {key: stored_form(spec.local_shape(rank()), spec.dtype) for key, spec in specs.items()}
        sizes = {key: math.prod(shape) * dtype.itemsize for key, (shape, dtype) in forms.items()}
        self._header = Header.plan(path, forms, {key: "0" * checksums_length(n) for key, n in sizes.items()})
        path.touch(exist_ok=False)

    def add(self, key: str, data: np.ndarray) -> None:
        self._header.metadata[key] = checksums(data)
        write_at(self._header.path, [(self._header.array(key).offset, data.data)])

    def finish(self) -> None:
        write_at(self._header.path, [(0, bytes(self._header))])
        sync(self._header.path)


def _switch(writer: Writer, files: list[str], encoded: Any, entries: dict[str, Entry]) -> None:
    folder = writer.folder
    for name in files:
        if not (folder / name).exists():
            raise FileError(f"rank 0 cannot see {name}; save to a file system that all ranks share")
    tensors = {name: entry.to_json() for name, entry in entries.items()}
    index = {"format": FORMAT, "version": VERSION, "files": files, "tensors": tensors, "state": encoded}
    sync(folder)
    replace_file(folder / INDEX, f"{json.dumps(index)}\n".encode())
    writer.staging.publish_folder()
