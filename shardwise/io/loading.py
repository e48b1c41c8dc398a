"""Reading saved tensors straight into the layouts that they will have."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import module_for, to_device
from shardwise.backend.dtypes import as_dtype
from shardwise.comm.world import rank, require_in_world
from shardwise.errors import ArgumentError, DTypeError, LayoutError
from shardwise.io import tree
from shardwise.io.agreement import Job, PathLike, first_said
from shardwise.io.errors import FileError, FormatError
from shardwise.io.safetensors import DTYPES
from shardwise.io.sources import Readable, Source, open_source, stamp
from shardwise.io.writer import finish_pending
from shardwise.layout import DistAttr, PlacementsLike, ProcessMesh, Shape, TensorSpec, as_attr
from shardwise.runtime.moves import moved
from shardwise.runtime.tensor import DistTensor

_ATTEMPTS = 3


class TensorInfo(NamedTuple):
    shape: Shape
    dtype: np.dtype


def list_tensors(path: PathLike) -> dict[str, TensorInfo]:
    """The dotted name, shape and dtype of each stored tensor and array. Reads no data. All ranks call it."""
    job = Job("load", path)
    source = read_one_save(job, lambda: open_source(job.path))
    return {name: TensorInfo(stored.shape, stored.dtype) for name, stored in source.tensors.items()}


def load(
    path: PathLike,
    mesh: ProcessMesh,
    placements: Mapping[Any, Any] | None = None,
    *,
    only: Iterable[str] | None = None,
    device: str | None = None,
) -> dict[Any, Any]:
    """Open a checkpoint, a .safetensors file or a Hugging Face folder, on any mesh. All ranks call it.

    `placements` maps dotted names to placements on `mesh`, or to DistAttrs on any mesh; other tensors are
    replicated. With `only`, the result is a flat dict of just those names.
    """
    job = Job("load", path)
    return read_one_save(job, lambda: _load(open_source(job.path), mesh, placements, only, device))


def read_one_save(job: Job, read: Callable[[], Any]) -> Any:
    """The result of `read`, from a run during which no other job replaced the path's contents."""
    finish_pending(job.path)
    for _ in range(_ATTEMPTS):
        before = stamp(job.path)
        # No rank reads until all have looked, so whichever reads newer contents than another will notice.
        job.agree()
        result = job.attempt(read)
        if not first_said(stamp(job.path) != before or None):
            job.agree()
            return result
        job.forget_failure()
        del result
    raise FileError(f"cannot load {job.path}: another job keeps saving over it; load a copy, or try again")


def _load(
    source: Source, mesh: ProcessMesh, placements: Any, only: Iterable[str] | None, device: str | None
) -> Any:
    tags = source.tags()
    named = {} if placements is None else _by_dotted_name(placements, tags, _branches(tags))
    names = list(tags) if only is None else [only] if isinstance(only, str) else list(only)
    for name in names:
        _require_known(name, tags, "only")
        if (dtype := source.tensors[name].dtype).kind != "c" and dtype not in DTYPES.values():
            raise FormatError(
                f"{name!r} has dtype {dtype}, which a tensor cannot hold; leave it out with `only`, or use "
                "an unquantized file"
            )
    layouts = {
        name: _layout(name, named.get(name), mesh, len(source.tensors[name].shape))
        for name in names
        if name in named or tags[name] == "tensor"
    }

    def fetch(tag: str, name: str) -> Any:
        stored = source.tensors[name]
        if name in layouts:
            return read_tensor(stored, layouts[name], device)
        stored.verify(whole := tuple(map(range, stored.shape)))
        array = np.empty(stored.shape, stored.dtype)
        stored.read(whole, array)
        return array[()] if tag == "scalar" else array

    return tree.decode(source.state, fetch) if only is None else {n: fetch(tags[n], n) for n in names}


def _branches(names: Iterable[str]) -> set[str]:
    """The dotted names of the dicts and lists that hold `names`."""
    return {name[:at] for name in names for at, letter in enumerate(name) if letter == "."}


def _by_dotted_name(
    placements: Any, names: Collection[str], branches: set[str], prefix: str = ""
) -> dict[str, PlacementsLike]:
    """`placements` may also be nested as the state is."""
    if not isinstance(placements, Mapping):
        raise DTypeError(f"placements is a dict by name, as in {{'w': [Shard(0)]}}, not {placements!r}")
    found = {}
    for key, value in placements.items():
        name = f"{prefix}{key}"
        if name not in names and isinstance(value, Mapping) and name in branches:
            found.update(_by_dotted_name(value, names, branches, f"{name}."))
        else:
            _require_known(name, names, "placements")
            found[name] = value
    return found


def _require_known(name: str, names: Collection[str], argument: str) -> None:
    if name not in names:
        close = " or ".join(map(repr, difflib.get_close_matches(str(name), names)))
        advice = f"did you mean {close}?" if close else "sw.io.list_tensors(path) gives the names"
        raise ArgumentError(f"`{argument}` names {name!r}, but no such tensor was saved; {advice}")


def _layout(name: str, placements: PlacementsLike, mesh: ProcessMesh, ndim: int) -> DistAttr:
    try:
        return as_attr(placements, placements.mesh if isinstance(placements, DistAttr) else mesh, ndim)
    except LayoutError as error:
        raise LayoutError(f"{name!r}: {error}") from None


def read_tensor(stored: Readable, layout: DistAttr, device: str | None) -> DistTensor:
    """Nothing is sent: each rank reads its own box."""
    require_in_world(layout.mesh)
    spec, block = TensorSpec(stored.shape, layout.reduced(), as_dtype(stored.dtype), device or "cpu"), None
    module_for(spec.device)
    if rank() in layout.mesh:
        stored.verify(spec.box(rank()))
        block = buffers.empty(spec.local_shape(rank()), spec.dtype)
        stored.read(spec.box(rank()), block)
        block = to_device(block, spec.device)
    return moved(DistTensor(block, spec), layout, "load")
