"""A checkpoint's index.json: the state, how each tensor is cut, and which file holds each block."""

from __future__ import annotations

import json
import math
import operator
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from shardwise.backend.dtypes import as_dtype
from shardwise.errors import DTypeError, ShardwiseError
from shardwise.io.errors import FormatError
from shardwise.layout import Shape

INDEX = "index.json"
FORMAT = "shardwise-checkpoint"
VERSION = 1
SHARD_NAME = re.compile(r"shard-[0-9a-f]{12}-\d{5,}\.safetensors")
_MOST_AXES = 64


def shard_name(generation: str, rank: int) -> str:
    return f"shard-{generation}-{rank:05}.safetensors"


def stored_form(shape: Shape, dtype: np.dtype) -> tuple[Shape, np.dtype]:
    """Of a block in a shard. safetensors has no complex128, so complex numbers are pairs of reals."""
    return ((*shape, 2), np.finfo(dtype).dtype) if dtype.kind == "c" else (shape, dtype)


def require_possible(shape: Shape, dtype: np.dtype) -> None:
    """Raise ValueError unless an array could have this shape. One that is empty takes no room in its file."""
    if len(shape) > _MOST_AXES or math.prod(max(n, 1) for n in shape) * dtype.itemsize > sys.maxsize:
        raise ValueError(f"no array can have the shape {shape!s:.80}")


@dataclass(frozen=True)
class Entry:
    """A tensor as a grid of blocks."""

    key: str
    """The blocks' name in their shards. Entries for one tensor under several names share it."""
    dtype: np.dtype
    cuts: list[list[int]]
    """For each axis, where its parts start, and then its length."""
    shards: list[int | None]
    """For each block in row-major order, its place in the index's list of files; None if it is empty."""

    @property
    def shape(self) -> Shape:
        return tuple(cuts[-1] for cuts in self.cuts)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "dtype": self.dtype.name, "shape": self.shape}

    @classmethod
    def from_json(cls, fields: Any) -> Entry:
        try:
            dtype = as_dtype(str(fields["dtype"]))
        except (DTypeError, SyntaxError):
            raise ValueError(f"no tensor has the dtype {fields['dtype']!r}") from None
        entry = cls(str(fields["key"]), dtype, fields["cuts"], fields["shards"])
        filled = [shard for shard in entry.shards if shard is not None]
        if (
            any(cuts[0] != 0 or cuts != sorted(map(operator.index, cuts)) for cuts in entry.cuts)
            or len(set(filled)) != len(filled)
            or list(entry.shape) != fields["shape"]
            or len(entry.shards) != math.prod(len(cuts) - 1 for cuts in entry.cuts)
        ):
            raise ValueError(f"the blocks of {entry.key!r} do not tile its shape")
        require_possible(entry.shape, dtype)
        return entry


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Report missing fields and values of the wrong type as damage to the file."""
    try:
        yield
    except ShardwiseError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(
            f"{path.name} is truncated or corrupt ({type(error).__name__}: {error}); restore it from a copy"
        ) from None


def read_index(folder: Path) -> dict[str, Any]:
    with parsing(folder / INDEX):
        index = json.loads((folder / INDEX).read_bytes())
        if not isinstance(index, dict) or index.get("format") != FORMAT:
            raise FormatError(f"its {INDEX} is not that of a shardwise checkpoint")
        if index["version"] > VERSION:
            raise FormatError(
                f"it has the newer format version {index['version']}, and this shardwise knows versions "
                f"up to {VERSION}; upgrade shardwise"
            )
    return index


def inside(folder: Path, name: str) -> Path:
    """A file that an index names. Links are followed, since Hugging Face's cache is made of them."""
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise FormatError(f"the index points outside its folder, at {name!r}; that file was not opened")
    return folder / name
