"""NumPy's files. All ranks make each call, and one file is written."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from shardwise.io.agreement import Job, gathered
from shardwise.io.npy import load_npy, save_npy
from shardwise.layout import DistAttr, ProcessMesh
from shardwise.numpy.arrays import Distributed, as_laid_out, from_numpy
from shardwise.numpy.creation import asarray
from shardwise.numpy.dispatch import Operands, overrides
from shardwise.ops.placement import is_large, split_layout, world_mesh
from shardwise.runtime.mode import require_values
from shardwise.runtime.moves import moved, to
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import mapped


def _is_path(file: Any) -> bool:
    return isinstance(file, str | os.PathLike)


def _shared_name(file: Any) -> str | None:
    """None where each rank has its own: a buffer, standard output, or a temporary path.

    For a file on disk it also waits for all ranks. One that had yet to open it would empty it.
    """
    name = os.fspath(file) if _is_path(file) else getattr(file, "name", None)
    if not isinstance(name, str) or file is sys.stdout or file is sys.stderr:
        return None
    require_values("reading or writing a file")
    digest = hashlib.blake2b(os.fsencode(os.path.abspath(name)), digest_size=8).digest()
    everyones = gathered(np.frombuffer(bytearray(digest), np.int64))
    return name if (everyones == everyones[0]).all() else None


def write_once(function: Callable[..., Any], file: Any, *args: Any, **options: Any) -> None:
    """Rank 0 gathers the arrays and writes. When any rank returns, the file is there."""
    operands = Operands(args, options)
    if (name := _shared_name(file)) is None:
        values, options = operands.whole("writing a file for each rank")
        function(file, *values, **options)
        return

    def on_first_rank(tensor: DistTensor) -> Any:
        layout = DistAttr.replicated(ProcessMesh([0]), tensor.ndim)
        return to(moved(tensor.detach(), layout, "save"), "cpu").local

    def write() -> None:
        function(file, *args, **options)
        if hasattr(file, "flush"):
            file.flush()

    args, options = mapped(on_first_rank, (operands.args, operands.options), DistTensor)
    Job("save", name).on_first(write)


@overrides(np.save)
def _save(file: Any, arr: Any, *args: Any, **options: Any) -> None:
    if _is_path(file) and type(arr) in (Distributed, DistTensor) and _shared_name(file):
        save_npy(file, asarray(arr)._read())
    else:
        write_once(np.save, file, arr, *args, **options)


overrides(np.savetxt)(lambda fname, *args, **options: write_once(np.savetxt, fname, *args, **options))
overrides(np.savez)(lambda file, *args, **options: write_once(np.savez, file, *args, **options))
overrides(np.savez_compressed)(
    lambda file, *args, **options: write_once(np.savez_compressed, file, *args, **options)
)


class _Archive(np.lib.npyio.NpzFile):
    def __getitem__(self, key: str) -> Any:
        return from_numpy(super().__getitem__(key))


def _header(path: Any) -> tuple[Any, ...] | None:
    """The shape, Fortran order and dtype of a .npy file. What is wrong with a file is left to NumPy."""
    readers = {(1, 0): npy_format.read_array_header_1_0, (2, 0): npy_format.read_array_header_2_0}
    with open(path, "rb") as file:
        try:
            return readers[npy_format.read_magic(file)](file)
        except (KeyError, ValueError):
            return None


@overrides(np.load)
def _load(file: Any, mmap_mode: Any = None, *args: Any, **options: Any) -> Any:
    header = _header(file) if _is_path(file) and mmap_mode in (None, "r", "c") else None
    if header and is_large(header[0], header[2]) and _shared_name(file):
        tensor = load_npy(file, world_mesh(), split_layout(header[0]))
        loaded = as_laid_out(tensor, tuple(range(tensor.ndim))[::-1] if header[1] else None)
        loaded.flags.writeable = mmap_mode != "r"
        return loaded
    loaded = np.load(file, mmap_mode, *args, **options)
    if type(loaded) is np.lib.npyio.NpzFile:
        loaded.__class__ = _Archive
    return from_numpy(loaded)
