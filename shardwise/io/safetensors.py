"""The header of a safetensors file. The data goes through `stored`, since ranks take only boxes of it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from shardwise.backend.dtypes import bfloat16
from shardwise.errors import DTypeError
from shardwise.io.errors import FormatError
from shardwise.io.index import require_possible
from shardwise.io.stored import StoredArray
from shardwise.layout import Shape

SUFFIX = ".safetensors"
METADATA = "__metadata__"

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": bfloat16,
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
QUANTIZED: dict[str, np.dtype] = {
    "F4": np.dtype(ml_dtypes.float4_e2m1fn),
    "F6_E2M3": np.dtype(ml_dtypes.float6_e2m3fn),
    "F6_E3M2": np.dtype(ml_dtypes.float6_e3m2fn),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
"""These are listed, but no tensor holds them."""


def dtype_code(name: str, dtype: np.dtype) -> str:
    for code, known in DTYPES.items():
        if known == dtype:
            return code
    raise DTypeError(
        f"{name!r} has dtype {dtype}, which safetensors cannot hold; cast it, or use sw.save_npy"
    )


class Header:
    def __init__(self, path: Path, entries: dict[str, Any], metadata: dict[str, str], size: int = 0) -> None:
        self.path, self.entries, self.metadata = path, entries, metadata
        self.size = size or -(-len(self._text()) // 8) * 8
        """Of the JSON text with its padding."""

    @classmethod
    def read(cls, path: Path) -> Header:
        from safetensors import SafetensorError, safe_open

        with open(path, "rb") as file:
            try:
                # The library checks the header against the file's size, so the rest can trust it.
                safe_open(path, "numpy")
            except SafetensorError as error:
                if file.read(23) == b"version https://git-lfs":
                    raise FormatError(f"{path.name} is only a Git LFS pointer; run `git lfs pull`") from None
                raise FormatError(
                    f"{path.name} is truncated, corrupt or not a safetensors file ({error}); "
                    "copy or download it again"
                ) from None
            size = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(size))
        return cls(path, entries, entries.pop(METADATA, None) or {}, size)

    @classmethod
    def plan(
        cls, path: Path, arrays: Mapping[str, tuple[Shape, np.dtype]], metadata: dict[str, str]
    ) -> Header:
        """For a new file. Values of `metadata` may later be replaced by others of the same length."""
        entries: dict[str, Any] = dict.fromkeys(arrays)
        end = 0
        # The widest first, so that every array is aligned for readers that map the file.
        for name, (shape, dtype) in sorted(arrays.items(), key=lambda item: -item[1][1].itemsize):
            start, end = end, end + math.prod(shape) * dtype.itemsize
            entries[name] = {"dtype": dtype_code(name, dtype), "shape": shape, "data_offsets": (start, end)}
        return cls(path, entries, metadata)

    def array(self, name: str) -> StoredArray:
        if name not in self.entries:
            raise FormatError(f"the index puts {name!r} in {self.path.name}, which does not hold it")
        entry = self.entries[name]
        # A dtype that is newer than this table is listed as void.
        dtype = DTYPES.get(entry["dtype"], QUANTIZED.get(entry["dtype"], np.dtype("V1")))
        require_possible(entry["shape"], dtype)
        return StoredArray(self.path, 8 + self.size + entry["data_offsets"][0], tuple(entry["shape"]), dtype)

    def __bytes__(self) -> bytes:
        return self.size.to_bytes(8, "little") + self._text().ljust(self.size)

    def _text(self) -> bytes:
        return json.dumps({METADATA: self.metadata, **self.entries}, separators=(",", ":")).encode()
