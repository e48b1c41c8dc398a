"""`x.flat`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwise.ops.composing import indices_along
from shardwise.ops.indexing.editing import put
from shardwise.runtime.tensor import DistTensor


class Flat:
    """A tensor's elements in C order, to index and to assign to. Writes reach the tensor."""

    def __init__(self, base: DistTensor) -> None:
        self.base = base

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[DistTensor]:
        return iter(self.copy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.base, dtype).ravel()

    def copy(self) -> DistTensor:
        return self.base.flatten()

    def __getitem__(self, key: Any) -> DistTensor:
        if isinstance(key, int | np.integer) and 0 <= key < len(self):
            return self.base[np.unravel_index(key, self.base.shape)]
        return self.copy()[key].copy()

    def __setitem__(self, key: Any, values: Any) -> None:
        flat = self.copy()
        chosen = indices_along(flat, 0)[key]
        if chosen.size:
            put(flat, chosen, values)
            self.base[...] = flat.reshape(self.base.shape)
