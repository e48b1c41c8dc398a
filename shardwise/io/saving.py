"""Writing a checkpoint. New shards go beside the old ones, and replacing the index switches between them."""

from __future__ import annotations

import json
import math
import secrets
import shutil
import warnings
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.backend.devices import device_of
from shardwise.comm.world import rank, world_size
from shardwise.io import tree
from shardwise.io.agreement import Job, PathLike, first_said
from shardwise.io.errors import FileError, FormatError
from shardwise.io.index import FORMAT, INDEX, SHARD_NAME, VERSION, Entry, read_index, shard_name, stored_form
from shardwise.io.safetensors import SUFFIX, Header, dtype_code
from shardwise.io.single_file import require_same_call, require_shared, undone_on_error, write_file
from shardwise.io.sources import STATE_KEY
from shardwise.io.stored import checksums, checksums_length, host_bytes, publish, staging_path, sync, write_at
from shardwise.layout import ProcessMesh, TensorSpec, parts
from shardwise.runtime.dispatch import replicated
from shardwise.runtime.moves import reduced
from shardwise.runtime.tensor import DistTensor


def save(path: PathLike, state: Mapping[Any, Any]) -> None:
    """Write a nested dict of tensors and plain values, atomically. All ranks call it.

    The result is a checkpoint folder or, if `path` ends in .safetensors, one file for other tools.
    """
    job = Job("save", path)
    encoded, leaves = job.on_all(tree.encode, state)
    arrays = {name: leaf for name, leaf in leaves.items() if not isinstance(leaf, DistTensor)}
    tensors = leaves | {
        name: replicated(array, ProcessMesh([0]), device_of(array), copy=False)
        for name, array in arrays.items()
    }
    require_same_call(job, tensors)
    encoded = _first_ranks(encoded, arrays)
    if job.path.suffix == SUFFIX:
        _export(job, encoded, tensors)
    else:
        _write_checkpoint(job, encoded, tensors)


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


def _export(job: Job, encoded: Any, tensors: dict[str, DistTensor]) -> None:
    # transformers asks for the name of a framework; the bytes are the same in all of them.
    metadata = {"format": "pt"}
    if encoded != {"dict": {name: {"tensor": name} for name in tensors}}:
        metadata[STATE_KEY] = json.dumps(encoded)
    header = job.on_all(Header.plan, job.path, {n: (x.shape, x.dtype) for n, x in tensors.items()}, metadata)
    write_file(job, bytes(header), [(header.array(name).offset, x) for name, x in tensors.items()])


def _write_checkpoint(job: Job, encoded: Any, tensors: dict[str, DistTensor]) -> None:
    path = job.path.resolve()
    entries, writers = job.on_all(_assign, tensors)
    place, generation = job.on_first(_begin, path)
    folder, files = Path(place), [shard_name(generation, writer) for writer in writers]
    with undone_on_error(lambda: _discard(folder, path)):
        job.attempt(require_shared, folder)
        number = writers.index(rank()) if rank() in writers else -1
        own = {e.key: tensors[e.key]._spec for e in entries.values() if number in e.shards}
        shard = job.attempt(_Shard, folder / files[number], own) if own else None
        for key in dict.fromkeys(entry.key for entry in entries.values()):
            block = reduced(tensors[key].detach(), "save")._block
            if shard and key in own:
                job.attempt(shard.add, key, block)
        if shard:
            job.attempt(shard.finish)
        job.agree()
        job.on_first(_commit, folder, path, files, encoded, entries)


def _assign(tensors: dict[str, DistTensor]) -> tuple[dict[str, Entry], list[int]]:
    """Give each block to one of its replicas, evening out the bytes. Also lists the ranks that write."""
    loads = np.zeros(world_size(), np.int64)
    by_identity: dict[int, Entry] = {}
    for name, tensor in tensors.items():
        if id(tensor) in by_identity:
            continue
        dtype_code(name, stored_form((), tensor.dtype)[1])
        attr, mesh = tensor.dist_attr, tensor.mesh
        cuts = [
            [0, *(part.stop for part in parts(n, attr.part_count(a)))] for a, n in enumerate(tensor.shape)
        ]
        sizes = np.ravel(math.prod(np.ix_(*map(np.diff, cuts)))) * tensor.itemsize
        others = [dim for dim in range(mesh.ndim) if dim not in attr.sharded_dims]
        replicas = mesh.grid.transpose([*others, *attr.sharded_dims]).reshape(-1, len(sizes))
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

    def add(self, key: str, block: Any) -> None:
        data = host_bytes(block)
        self._header.metadata[key] = checksums(data)
        write_at(self._header.path, [(self._header.array(key).offset, data.data)])

    def finish(self) -> None:
        write_at(self._header.path, [(0, bytes(self._header))])
        sync(self._header.path)


def _begin(path: Path) -> tuple[str, str]:
    """The folder to write in, and a mark that sets this save's shards apart from all others."""
    folder = path if path.exists() else staging_path(path)
    if (path / INDEX).exists():
        try:
            read_index(path)
        except FormatError as error:
            raise FileError(f"the folder is not a checkpoint that can be replaced, because {error}") from None
    elif path.exists() and (not path.is_dir() or not all(map(_is_ours, path.iterdir()))):
        raise FileError("it exists and is not a checkpoint, so it is left alone; choose another path")
    folder.mkdir(parents=True, exist_ok=True)
    _sweep(folder)
    return str(folder), secrets.token_hex(6)


def _commit(folder: Path, path: Path, files: list[str], encoded: Any, entries: dict[str, Entry]) -> None:
    for name in files:
        if not (folder / name).exists():
            raise FileError(f"rank 0 cannot see {name}; save to a file system that all ranks share")
    tensors = {name: entry.to_json() for name, entry in entries.items()}
    index = {"format": FORMAT, "version": VERSION, "files": files, "tensors": tensors, "state": encoded}
    staged = staging_path(folder / INDEX)
    staged.write_text(json.dumps(index) + "\n")
    sync(staged)
    sync(folder)
    publish(staged, folder / INDEX)
    if folder != path:
        publish(folder, path)
    # The checkpoint is complete, and the next save sweeps again.
    with suppress(OSError):
        _sweep(path)


def _is_ours(file: Path) -> bool:
    return bool(SHARD_NAME.fullmatch(file.name)) or file == staging_path(file.with_name(INDEX))


def _sweep(folder: Path) -> None:
    """Delete the shards that the index does not name. Files that others put in the folder stay."""
    current = set(read_index(folder).get("files", ())) if (folder / INDEX).exists() else set()
    for file in list(folder.iterdir()):
        if _is_ours(file) and file.name not in current:
            file.unlink()


def _discard(folder: Path, path: Path) -> None:
    if folder == path:
        _sweep(folder)
    else:
        shutil.rmtree(folder)
