"""What `load` opens: a checkpoint folder, a safetensors file or a Hugging Face folder."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from shardwise.backend.devices import Array
from shardwise.io import tree
from shardwise.io.errors import FormatError, MissingFileError
from shardwise.io.index import INDEX, SHARD_NAME, Entry, inside, parsing, read_index, stored_form
from shardwise.io.safetensors import SUFFIX, Header
from shardwise.io.stored import StoredArray
from shardwise.layout import Box, Shape, box_shape, box_slices, overlap

STATE_KEY = "shardwise.state"
"""In the metadata of an exported file: the nesting and the plain values."""


class Readable(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...
    def verify(self, box: Box) -> None:
        """Raise unless the files hold the box. It comes before any memory is set aside for it."""

    def read(self, box: Box, out: np.ndarray) -> None: ...


@dataclass(frozen=True)
class Source:
    state: Any
    """As `tree` encodes it."""
    tensors: Mapping[str, Readable]

    def tags(self) -> dict[str, str]:
        """What each name was when it was saved: "tensor", "array" or "scalar"."""
        found: dict[str, str] = {}
        tree.decode(self.state, lambda tag, name: found.setdefault(name, tag))
        if found.keys() != self.tensors.keys():
            raise ValueError(f"no tensor or no place for {min(found.keys() ^ self.tensors.keys())!r}")
        return found


def open_source(path: Path) -> Source:
    if not path.exists():
        raise MissingFileError("no such file or folder; check the path")
    if path.is_dir():
        path = _main_file(path)
    with parsing(path):
        if path.name == INDEX:
            source = _checkpoint(path.parent)
        else:
            source = _hugging_face(path) if path.suffix == ".json" else _single_file(path)
        source.tags()
    return source


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Differs once a save has replaced what `path` holds."""
    try:
        found = (_main_file(path) if path.is_dir() else path).stat()
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_mtime_ns, found.st_size


def _main_file(folder: Path) -> Path:
    for pattern in (
        INDEX,
        f"model{SUFFIX}",
        f"model{SUFFIX}.index.json",
        f"*{SUFFIX}.index.json",
        f"*{SUFFIX}",
    ):
        found = sorted(file.name for file in folder.glob(pattern) if not file.name.startswith("."))
        if any(map(SHARD_NAME.fullmatch, found)):
            raise MissingFileError(f"it has shards but no {INDEX}: its first save did not finish")
        if len(found) > 1:
            raise FormatError(f"it holds {found[0]} and {found[1]}, and no index joins them; name one file")
        if found:
            return folder / found[0]
    raise MissingFileError(
        f"the folder has no {INDEX} and no {SUFFIX} file; pickled weights (.bin, .pt) are never read, "
        "so convert them to safetensors"
    )


def _flat(tensors: Mapping[str, StoredArray]) -> Source:
    return Source({"dict": {name: {"tensor": name} for name in tensors}}, tensors)


def _single_file(path: Path) -> Source:
    if path.suffix in (".npy", ".npz", ".bin", ".pt", ".pth", ".pkl"):
        raise FormatError(
            f"sw.load reads checkpoint folders and {SUFFIX} files; sw.load_npy reads .npy files"
        )
    header = Header.read(path)
    tensors = {name: header.array(name) for name in header.entries}
    if STATE_KEY in header.metadata:
        return Source(json.loads(header.metadata[STATE_KEY]), tensors)
    return _flat(tensors)


def _hugging_face(path: Path) -> Source:
    files = {
        name: inside(path.parent, file) for name, file in json.loads(path.read_bytes())["weight_map"].items()
    }
    header = cache(_shard_header)
    return _flat({name: header(file).array(name) for name, file in files.items()})


def _shard_header(path: Path) -> Header:
    if not path.exists():
        raise MissingFileError(f"the shard {path.name} is missing; copy or download the whole folder again")
    return Header.read(path)


def _checkpoint(folder: Path) -> Source:
    index, header = read_index(folder), cache(_shard_header)
    files = dict(enumerate(inside(folder, name) for name in index["files"]))
    tensors = {
        name: _Blocks(Entry.from_json(fields), files, header) for name, fields in index["tensors"].items()
    }
    return Source(index["state"], tensors)


class _Blocks:
    """A tensor of a checkpoint. Only the shards that a box touches are opened."""

    def __init__(self, entry: Entry, files: Mapping[int, Path], header: Callable[[Path], Header]) -> None:
        self.shape, self.dtype = entry.shape, entry.dtype
        self._entry, self._header = entry, header
        paths = np.array([None if shard is None else files[shard] for shard in entry.shards])
        self._paths: Array = paths.reshape([len(cuts) - 1 for cuts in entry.cuts])

    def verify(self, box: Box) -> None:
        list(self._touched(box))

    def read(self, box: Box, out: Array) -> None:
        for block, stored in self._touched(box):
            shared = tuple(map(overlap, block, box))
            stored.read(_within(shared, block), out[(*box_slices(_within(shared, box)), ...)])

    def _touched(self, box: Box) -> Iterator[tuple[Box, StoredArray]]:
        cuts = [list(map(range, starts, starts[1:])) for starts in self._entry.cuts]
        touched = [
            [index for index, part in enumerate(parts) if overlap(part, wanted)]
            for parts, wanted in zip(cuts, box, strict=True)
        ]
        for place in itertools.product(*touched):
            block = tuple(parts[index] for parts, index in zip(cuts, place, strict=True))
            yield block, self._stored(self._paths[place], box_shape(block))

    def _stored(self, path: Path | None, shape: Shape) -> StoredArray:
        key = self._entry.key
        if path is None:
            raise FormatError(f"{INDEX} is corrupt: it names no shard for a block of {key!r}")
        header = self._header(path)
        with parsing(path):
            found = header.array(key)
        if (found.shape, found.dtype) != stored_form(shape, self.dtype):
            raise FormatError(
                f"{path.name} is corrupt or from another checkpoint: it holds {key!r} as "
                f"{found.dtype}{list(found.shape)}, but the index says {self.dtype}{list(shape)}"
            )
        return replace(found, shape=shape, dtype=self.dtype, checksums=header.metadata.get(key, ""))


def _within(box: Box, outer: Box) -> Box:
    return tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))
