"""One file that all ranks write together, and that takes its name only when it is complete."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from shardwise.comm.world import rank
from shardwise.errors import ArgumentError
from shardwise.io.agreement import Job, first_said
from shardwise.io.errors import FileError
from shardwise.io.stored import StoredArray, publish, staging_path, sync
from shardwise.layout import DistAttr, TensorSpec
from shardwise.runtime.moves import moved
from shardwise.runtime.tensor import DistTensor

# Shorter pieces are cheaper to send between ranks than to write one by one.
_LONG_RUN_BYTES = 64 * 1024


def require_same_call(job: Job, tensors: Mapping[str, DistTensor]) -> None:
    """Ranks that disagree on the path or the tensors would write a file with holes."""
    mine = [f"the path {job.path}", *(f"{name!r}, {x._spec} on {x.mesh}" for name, x in tensors.items())]
    theirs = first_said(mine)

    def compare() -> None:
        for own, other in zip([*mine, "nothing more"], [*theirs, "nothing more"], strict=False):
            if own != other:
                raise ArgumentError(
                    f"rank 0 passed {other}, but rank {rank()} passed {own}; all must make the same call"
                )

    job.on_all(compare)


@contextmanager
def undone_on_error(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except Exception:
        if rank() == 0:
            with suppress(OSError):
                undo()
        raise


def write_file(job: Job, header: bytes, tensors: Sequence[tuple[int, DistTensor]]) -> None:
    """`header`, and each tensor in C order at its offset."""
    path = job.path.resolve()
    staged = staging_path(path)
    with undone_on_error(staged.unlink):
        job.on_first(_begin, path, staged, header)
        job.attempt(require_shared, staged)
        wrote = rank() == 0
        for offset, tensor in tensors:
            tensor = moved(tensor.detach(), _in_long_runs(tensor._spec), "save")
            if _writes(tensor.dist_attr):
                stored = StoredArray(staged, offset, tensor.shape, tensor.dtype)
                job.attempt(stored.write, tensor._spec.box(rank()), tensor._block)
                wrote = True
        if wrote:
            job.attempt(sync, staged)
        job.agree()
        job.on_first(publish, staged, path)


def require_shared(path: Path) -> None:
    if not path.exists():
        raise FileError(
            f"rank {rank()} cannot see what rank 0 made; save to a file system that all ranks share"
        )


def _begin(path: Path, staged: Path, header: bytes) -> None:
    if path.exists() and not path.is_file():
        raise FileError("it exists and is not an ordinary file; choose another path")
    path.parent.mkdir(parents=True, exist_ok=True)
    staged.unlink(missing_ok=True)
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


def _writes(attr: DistAttr) -> bool:
    """Whether this rank is the first of its replicas."""
    mesh = attr.mesh
    return rank() in mesh and not mesh.index(rank(), set(range(mesh.ndim)) - set(attr.sharded_dims))
