"""`sw.compile`: the function's Python runs on every call, and its tensor work is recorded."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Callable
from types import MethodType
from typing import Any

from shardwise.errors import DTypeError, UsageError
from shardwise.graph.program import Context, Node, Program, Value, expand
from shardwise.graph.recording.recorder import Cache, Recorder
from shardwise.runtime.call import Call
from shardwise.runtime.interpreter import EAGER
from shardwise.runtime.mode import mode

WARN_AFTER_TRACES = 8


class Listing:
    """The programs that a call ran, each with how often."""

    def __init__(self, parts: dict[Any, int]) -> None:
        self._parts = [(p if type(p) is Program else _of_call(*p), count) for p, count in parts.items()]

    @property
    def nodes(self) -> list[Node]:
        return [node for program, _ in self._parts for node in program.nodes]

    @property
    def op_counts(self) -> Counter[str]:
        """How often each op ran, by its public name."""
        counts: Counter[str] = Counter()
        for program, times in self._parts:
            counts.update({name: count * times for name, count in program.op_counts.items()})
        return counts

    def __str__(self) -> str:
        return "\n\n".join(f"# {n} times\n" * (n > 1) + str(program) for program, n in self._parts)

    def __repr__(self) -> str:
        return f"<program of {len(self.nodes)} ops>"


def _of_call(call: Call, source: str) -> Program:
    operands: list[Any] = [spec and Value(spec) for spec in call.inputs]
    nodes = expand(call, operands, Context(source))
    return Program(list(filter(None, operands)), nodes, nodes[-1].results)


class Compiled:
    """Called like the function. `traces` counts the calls that had to build their program."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.__wrapped__ = fn
        self.traces = 0
        self._traces_in_a_row = 0
        self._cache = Cache()
        self._parts: dict[Any, int] | None = None

    @property
    def program(self) -> Listing:
        """What the latest call ran."""
        if self._parts is None:
            raise UsageError(
                "there is no program before the first call; call the function, or use sw.explain"
            )
        return Listing(self._parts)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if mode.interpreter is not EAGER:
            return self.__wrapped__(*args, **kwargs)
        recorder = mode.interpreter = Recorder(self._cache)
        try:
            try:
                result = self.__wrapped__(*args, **kwargs)
            except Exception:
                recorder.cut()
                raise
            del args, kwargs
            recorder.cut()
        finally:
            mode.interpreter = EAGER
            recorder.abandon()
        is_new, self._parts = recorder.has_built or self._parts is None, recorder.parts
        self.traces += is_new
        self._traces_in_a_row = self._traces_in_a_row + 1 if is_new else 0
        if self._traces_in_a_row == WARN_AFTER_TRACES:
            name = getattr(self.__wrapped__, "__name__", "the function")
            reason = "its ops, or their shapes, layouts, axes or slices, keep changing"
            warnings.warn(f"{name} builds a new program in every call, because {reason}", RuntimeWarning, 2)
        return result


def compile(fn: Callable[..., Any]) -> Compiled:
    """`fn`, with its tensor work put off, optimized and cached. It may be a whole training step or solver.

    Its Python code runs on every call, so it gives what `fn` gives, up to rounding.
    """
    if not callable(fn):
        raise DTypeError(f"compile takes a function, not {type(fn).__name__}; write sw.compile(fn)(x)")
    return Compiled(fn)
