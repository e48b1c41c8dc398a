"""NumPy's .npy files."""

from __future__ import annotations

import io
import os
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy_format

from shardwise.backend.dtypes import bfloat16
from shardwise.errors import DTypeError
from shardwise.io.agreement import Job, PathLike
from shardwise.io.blocks import require_agreement
from shardwise.io.errors import FormatError
from shardwise.io.index import require_possible
from shardwise.io.loading import read_one_save, read_tensor
from shardwise.io.single_file import write_file
from shardwise.io.sources import Readable
from shardwise.io.stored import StoredArray
from shardwise.layout import Box, PlacementsLike, ProcessMesh, Shape, as_attr, as_shape
from shardwise.runtime.tensor import DistTensor

# Version 3 differs from 2 only in the encoding of field names, which arrays of numbers do not have.
_HEADER_READERS = {
    (1, 0): npy_format.read_array_header_1_0,
    (2, 0): npy_format.read_array_header_2_0,
    (3, 0): npy_format.read_array_header_2_0,
}
_LONGEST_HEADER = 10_000  # NumPy's limit, which it applies only after reading the header


def save_npy(path: PathLike, x: DistTensor) -> None:
    """Write the file that `np.save` would, atomically and without gathering. All ranks call it."""
    job = Job("save_npy", path)
    job.path = _with_suffix(job.path)
    header = job.on_all(_header, x)
    require_agreement(job, {"x": x})
    write_file(job, header, [(len(header), x)])


def load_npy(
    path: PathLike, mesh: ProcessMesh, placements: PlacementsLike = None, *, device: str | None = None
) -> DistTensor:
    """Read a .npy file, each rank its own part. All ranks call it."""
    job = Job("load_npy", path)
    job.path = job.path if os.path.exists(job.path) else _with_suffix(job.path)

    def read() -> DistTensor:
        stored = _open(job.path)
        return read_tensor(stored, as_attr(placements, mesh, len(stored.shape)), device)

    return read_one_save(job, read)


def _with_suffix(path: Path) -> Path:
    return path if path.name.endswith(".npy") else Path(f"{path}.npy")


def _header(x: DistTensor) -> bytes:
    if not isinstance(x, DistTensor):
        raise DTypeError(f"save_npy takes a DistTensor, not a {type(x).__name__}; use np.save on one rank")
    if x.dtype == bfloat16:
        raise DTypeError(".npy has no bfloat16; save x.astype('float32'), or use sw.save")
    text = io.BytesIO()
    fields = {"descr": npy_format.dtype_to_descr(x.dtype), "fortran_order": False, "shape": x.shape}
    npy_format.write_array_header_1_0(text, fields)
    return text.getvalue()


def _open(path: Path) -> Readable:
    with open(path, "rb") as file:
        try:
            version = npy_format.read_magic(file)
            if version not in _HEADER_READERS:
                raise ValueError(f"its format version {version} is newer than 3.0")
            length = int.from_bytes(file.peek(4)[: 2 if version == (1, 0) else 4], "little")
            if length > _LONGEST_HEADER:
                raise ValueError(f"its header claims {length} bytes")
            shape, fortran_order, dtype = _HEADER_READERS[version](file)
            shape = as_shape(shape)
            require_possible(shape, dtype)
        # Python's parser reports deep nesting as a MemoryError.
        except (
            ValueError,
            TypeError,
            LookupError,
            SyntaxError,
            TokenError,
            RecursionError,
            MemoryError,
        ) as error:
            raise FormatError(
                f"it is truncated, corrupt or not a .npy file ({error}); unzip a .npz archive first"
            ) from None
        stored = StoredArray(path, file.tell(), shape[::-1] if fortran_order else shape, dtype)
    if dtype.hasobject:
        raise FormatError("it holds an object array, which is never unpickled; save numbers instead")
    if (size := path.stat().st_size - stored.offset) < stored.nbytes:
        raise FormatError(f"it is truncated: shape {shape} needs {stored.nbytes} bytes, but {size} are there")
    return _Transposed(stored, shape, dtype) if fortran_order else stored


@dataclass(frozen=True)
class _Transposed:
    stored: StoredArray
    shape: Shape
    dtype: np.dtype

    def verify(self, box: Box) -> None:
        self.stored.verify(box[::-1])

    def read(self, box: Box, out: np.ndarray) -> None:
        self.stored.read(box[::-1], out.T)
