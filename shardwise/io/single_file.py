"""One file that all ranks write together, and that takes its name only when it is complete."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from shardwise.comm.world import rank
from shardwise.io.agreement import Job
from shardwise.io.pages import Pages, writers_of
from shardwise.io.staging import scratch_name
from shardwise.io.stored import StoredArray, publish, sync, write_at
from shardwise.io.writer import PendingSave, Writer, require_shared
from shardwise.layout import DistAttr, TensorSpec
from shardwise.runtime.access import block_of, spec_of
from shardwise.runtime.moves import moved
from shardwise.runtime.tensor import DistTensor

# Shorter pieces are cheaper to send between ranks than to write one by one.
_LONG_RUN_BYTES = 64 * 1024


def write_file(
    job: Job, header: bytes, tensors: Sequence[tuple[int, DistTensor]], background: bool = False
) -> PendingSave | None:
    """`header`, and each tensor in C order at its offset."""
    with Writer(job, is_checkpoint=False, background=background) as writer:
        staged, pages = writer.folder / scratch_name(writer.generation, "file"), Pages()
        job.on_first(_begin, staged, header)
        job.attempt(require_shared, staged)
        for offset, tensor in sorted(tensors, key=lambda placed: placed[0]):
            tensor = moved(tensor.detach(), _in_long_runs(spec_of(tensor)), "save")
            spec, block = spec_of(tensor), block_of(tensor)
            data = writer.bytes_of(block) if rank() in writers_of(spec) else None
            if pieces := pages.add(StoredArray(staged, offset, spec.shape, spec.dtype), spec, data):
                writer.do(write_at, staged, pieces)
        writer.do(write_at, staged, pages.collect())
        writer.do(sync, staged)
        return writer.commit(lambda: publish(staged, writer.staging.path))


def _begin(staged: Path, header: bytes) -> None:
    staged.write_bytes(header)


def _in_long_runs(spec: TensorSpec) -> DistAttr:
    """The tensor's own shards if they lie in the file in long runs; else shards of an earlier axis."""
    attr = spec.attr.reduced()
    count = attr.mesh.count(attr.sharded_dims)
    if count == 1:
        return attr
    last = max(axis for axis in range(spec.ndim) if attr.part_count(axis) > 1)
    if math.prod(spec.shape[last:]) // attr.part_count(last) * spec.dtype.itemsize >= _LONG_RUN_BYTES:
        return attr
    first = next((axis for axis in range(last) if spec.shape[axis] >= count), None)
    if first is None:
        return attr
    return attr.with_mapping(attr.sharded_dims if axis == first else () for axis in range(spec.ndim))
