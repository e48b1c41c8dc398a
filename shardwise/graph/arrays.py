"""Plain arrays among the arguments of a traced function."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shardwise.graph.trees import flatten, mapped, unflatten
from shardwise.runtime.mode import mode
from shardwise.runtime.tensor import DistTensor

Producer = Callable[[], np.ndarray]

# What these return has a shape that does not depend on the first argument's values.
_METHODS = frozenset(["astype", "copy", "flatten", "ravel", "reshape", "squeeze", "swapaxes", "transpose"])
_FUNCTIONS = _METHODS | frozenset(["array_split", "concatenate", "expand_dims", "moveaxis", "split", "stack"])
_FACTS = frozenset(["device", "dtype", "itemsize", "nbytes", "ndim", "shape", "size"])


class PlainArguments:
    """The arrays of the present call. A program follows their values unless Python code has read them."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.lent: dict[int, tuple[np.ndarray, Producer]] = {}
        """Arrays that were handed out while tracing and have not reached an op."""
        self.stand_ins: list[weakref.ref[StandIn]] = []

    def stand_in(self, array: np.ndarray) -> StandIn:
        index = len(self.arrays)
        self.arrays.append(array)
        return StandIn(self, lambda: self.arrays[index])

    def claim(self, array: np.ndarray) -> Producer | None:
        """How to get this array again in a later call, if it comes from an argument."""
        return self.lent.pop(id(array), (None, None))[1]

    @property
    def were_taken(self) -> bool:
        """Whether the function read one, or kept one."""
        return bool(self.lent) or any(reference() is not None for reference in self.stand_ins)


class StandIn(np.lib.mixins.NDArrayOperatorsMixin):
    """Acts as an array. Slices, shape changes and arithmetic are repeated in each call; all else reads it."""

    def __init__(self, owner: PlainArguments, produce: Producer) -> None:
        self._owner, self._produce = owner, produce
        owner.stand_ins.append(weakref.ref(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = self._produce()[...]
        if mode.tracer is not None:
            self._owner.lent[id(array)] = (array, self._produce)
        return np.asarray(array, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if flatten((inputs, options), DistTensor)[0]:
            return NotImplemented
        if method == "__call__" and not options:
            return self._repeated(ufunc, inputs, options)
        return _with_values(getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if DistTensor in types:
            return NotImplemented
        if function.__name__ in _FACTS:
            return function(self._produce(), *args[1:], **options)
        if function.__name__ in _FUNCTIONS and not flatten((args[1:], options), StandIn)[0]:
            return self._repeated(function, args, options)
        return _with_values(function, args, options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "T":
            return self.transpose()
        if name in _METHODS:
            return lambda *args, **options: self._repeated(getattr(np.ndarray, name), (self, *args), options)
        return getattr(self._produce() if name in _FACTS else np.asarray(self), name)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if all(part is None or part is ... or isinstance(part, int | slice) for part in parts):
            return self._repeated(operator.getitem, (self, index), {})
        return _with_values(operator.getitem, (self, index), {})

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

    def _repeated(self, function: Callable[..., Any], args: Any, options: Any) -> Any:
        """Stand-ins for the results of a call that is made again whenever they are needed."""
        leaves, structure = flatten((args, options), (StandIn, np.ndarray))
        producers = [leaf._produce if isinstance(leaf, StandIn) else leaf.view for leaf in leaves]

        def compute(part: int | None = None) -> Any:
            args, options = unflatten(structure, (produce() for produce in producers))
            result = function(*args, **options)
            return np.asarray(result[part]) if part is not None else result

        first = compute()
        if isinstance(first, list | tuple):
            return type(first)(StandIn(self._owner, partial(compute, part)) for part in range(len(first)))
        return StandIn(self._owner, lambda: np.asarray(compute()))


def _with_values(function: Callable[..., Any], args: Any, options: Any) -> Any:
    args, options = mapped(np.asarray, (args, options), StandIn)
    return function(*args, **options)
