"""Compiling the CUDA source with NVRTC, on first use, and launching it on the current stream."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, module_for
from shardwise.backend.dtypes import bfloat16, working_dtype

C_TYPES = {
    np.dtype(np.float16): "__half",
    bfloat16: "Bfloat16",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
}
SOURCES = Path(__file__).parent
OPTIONS = ("--std=c++17",)
MAX_THREADS = 256
# Kernels loop, so any number of blocks does all of the work.
MAX_BLOCKS = 2**16
_WARP, _PACK_SIZE, _ALIGNMENT = 32, 4, 16
_SCALARS: dict[type, Any] = {int: np.int64, float: np.float64, bool: np.bool_}


def fits(first: Array, *others: Array | None) -> bool:
    """Whether the kernels take these: real floats that compute in one dtype, and `first` not empty."""
    return (
        first.size > 0
        and first.dtype in C_TYPES
        and all(x is None or working_dtype(x.dtype) == working_dtype(first.dtype) for x in others)
    )


def over_elements(kernel: str, types: tuple[Any, ...], *arguments: Any, size: int) -> None:
    """Launch "family.name<N, *types>" with `arguments` and `size`. Arrays must be C-contiguous."""
    pack = _pack_size(arguments, size)
    blocks = min(-(-size // (pack * MAX_THREADS)), MAX_BLOCKS)
    _launch(kernel, (pack, *types), blocks, _threads(size // pack), (*arguments, size))


def over_rows(
    kernel: str, types: tuple[Any, ...], *arguments: Any, rows: int, columns: int, blocks: int | None = None
) -> None:
    """Like `over_elements`, with a block of threads for each row, but no more than `blocks`."""
    pack = _pack_size(arguments, columns)
    _launch(
        kernel,
        (pack, *types),
        min(rows, blocks or MAX_BLOCKS),
        _threads(columns // pack),
        (*arguments, rows, columns),
    )


def _source_of(family: str) -> str:
    return "\n".join((SOURCES / name).read_text() for name in ("common.cuh", f"{family}.cu"))


def _pack_size(arguments: tuple[Any, ...], length: int) -> int:
    aligned = all(array.data.ptr % _ALIGNMENT == 0 for array in arguments if hasattr(array, "data"))
    return _PACK_SIZE if aligned and length % _PACK_SIZE == 0 else 1


def _threads(useful: int) -> int:
    return min(-(-useful // _WARP) * _WARP, MAX_THREADS)


def _launch(
    kernel: str, types: tuple[Any, ...], blocks: int, threads: int, arguments: tuple[Any, ...]
) -> None:
    _compiled(kernel, types)((blocks,), (threads,), tuple(map(_as_argument, arguments)))


def _as_argument(value: Any) -> Any:
    """CuPy passes a scalar's bytes as they are, so its type must be exactly the parameter's."""
    if value is None:
        return np.uintp(0)
    return _SCALARS[type(value)](value) if type(value) in _SCALARS else value


@cache
def _compiled(kernel: str, types: tuple[Any, ...]) -> Any:
    family, name = kernel.split(".")
    instance = f"{name}<{', '.join(C_TYPES[t] if isinstance(t, np.dtype) else str(t) for t in types)}>"
    module = module_for("cuda").RawModule(
        code=_source_of(family), options=OPTIONS, name_expressions=[instance]
    )
    return module.get_function(instance)
