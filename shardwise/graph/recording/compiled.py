"""`sw.compile`: trace a function for each kind of call, and replay it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np

from shardwise.errors import DTypeError, UsageError
from shardwise.graph.program import Program
from shardwise.graph.replay import Replay
from shardwise.graph.trace import Trace
from shardwise.graph.trees import flatten
from shardwise.runtime.mode import mode
from shardwise.runtime.tensor import DistTensor

KEPT_PROGRAMS = 32
WARN_AFTER_TRACES = 8


class Compiled:
    """Called like the function. `traces` counts how often the function itself has run."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.__wrapped__ = fn
        self.traces = 0
        self._traces_in_a_row = 0
        self._replays: dict[Any, list[Replay]] = {}
        self._program: Program | None = None

    @property
    def program(self) -> Program:
        """What the latest call ran."""
        if self._program is None:
            raise UsageError(
                "there is no program before the first call; call the function, or use sw.explain"
            )
        return self._program

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if mode.tracer is not None:
            return self.__wrapped__(*args, **kwargs)
        leaves, structure = flatten((args, kwargs) if kwargs else args, (DistTensor, np.ndarray))
        key: list[Any] = [structure, mode.records_grad, mode.implicit_comm]
        places: dict[int, int] = {}
        arguments: list[DistTensor] = []
        arrays: list[np.ndarray] = []
        for leaf in leaves:
            if isinstance(leaf, np.ndarray):
                arrays.append(leaf)
                key.append((leaf.shape, leaf.dtype))
            elif id(leaf) in places:
                key.append(places[id(leaf)])
            else:
                places[id(leaf)] = len(arguments)
                arguments.append(leaf)
                slot = leaf._slot
                key.append((leaf._spec, slot and (slot.spec, slot.grad_dtype, slot.node is None)))
        for replay in self._replays.get(tuple(key), ()):
            if (tensors := replay.bind(arguments)) is not None:
                self._traces_in_a_row = 0
                break
        else:
            replay, tensors = self._trace(tuple(key), args, kwargs)
        self._program = replay.program
        return replay.run(tensors, arrays)

    def _trace(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Replay, list[Any]]:
        self.traces += 1
        self._traces_in_a_row += 1
        earlier = self._replays.pop(key, [])
        variable = earlier[0].surroundings.changed() if earlier else None
        self._replays[key] = earlier
        trace = Trace(self.__wrapped__, args, kwargs)
        replay = Replay(trace)
        if (obstacle := trace.obstacle()) is None:
            earlier.insert(0, replay)
        while len(self._replays) > KEPT_PROGRAMS or sum(map(len, self._replays.values())) > KEPT_PROGRAMS:
            oldest = next(iter(self._replays))
            del self._replays[oldest][-1:]
            if not self._replays[oldest]:
                del self._replays[oldest]
        if self._traces_in_a_row == WARN_AFTER_TRACES:
            reason = obstacle or (
                f"{variable or 'a shape, layout or Python number among its inputs'} keeps changing; "
                "pass a number that changes as a 0-D NumPy array"
            )
            name = getattr(self.__wrapped__, "__name__", "the function")
            warnings.warn(
                f"{name} is traced anew for every call, because {reason}", RuntimeWarning, stacklevel=3
            )
        return replay, [held.tensor for held in trace.held]


def compile(fn: Callable[..., Any]) -> Compiled:
    """Trace `fn`, which may be a whole training step, optimize it, and replay it on later calls.

    Tensors, gradients, learning rates and random draws are followed. Other Python code runs only when
    the function is traced, which it is again for new shapes, layouts or Python numbers.
    """
    if not callable(fn):
        raise DTypeError(f"compile takes a function, not {type(fn).__name__}; write sw.compile(fn)(x)")
    return Compiled(fn)
