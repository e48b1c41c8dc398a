"""Plain arrays among the arguments of a traced function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


class PlainArguments:
    """The arrays of the present call. A program that reads them only through ops follows their values."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.lent: dict[int, tuple[np.ndarray, Callable[[], np.ndarray]]] = {}
        """Arrays that were handed out while tracing but reached no op, so Python may have read them."""

    def stand_in(self, array: np.ndarray) -> StandIn:
        index = len(self.arrays)
        self.arrays.append(array)
        return StandIn(self, lambda: self.arrays[index])

    def claim(self, array: np.ndarray) -> Callable[[], np.ndarray] | None:
        """How to get this array again in a later call, if it comes from an argument."""
        return self.lent.pop(id(array), (None, None))[1]


class StandIn(np.lib.mixins.NDArrayOperatorsMixin):
    """Acts as an array, and notices when its values are taken."""

    def __init__(self, owner: PlainArguments, produce: Callable[[], np.ndarray]) -> None:
        self._owner, self._produce = owner, produce

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = self._produce()[...]
        self._owner.lent[id(array)] = (array, self._produce)
        return np.asarray(array, dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "device"):
            return getattr(self._produce(), name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if all(part is None or part is ... or isinstance(part, int | slice) for part in parts):
            return StandIn(self._owner, lambda: np.asarray(self._produce()[index]))
        return np.asarray(self)[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        np.asarray(self)[index] = value

    def __len__(self) -> int:
        return len(self._produce())

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __index__(self) -> int:
        return np.asarray(self).__index__()
