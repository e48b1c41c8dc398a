"""What a function can see besides its arguments: its variables, and the objects that they lead to."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from shardwise.runtime.tensor import DistTensor

_NUMBERS = (int, float, complex, str, np.generic, type(None))
_MOST_OBJECTS = 20_000

Reader = Callable[[], Any]


class Surroundings:
    """A program stays valid while each variable that it may depend on holds what it did after tracing.

    Those are the variables that lead to a tensor or array it used, flags such as `training`, and the
    numbers and strings that the function's code names.
    """

    def __init__(self, roots: dict[str, Any], used: Sequence[Any]) -> None:
        self.names: dict[int, str] = {}
        """How the function reaches each used object, by id."""
        self._objects: list[tuple[str, Reader, Reader]] = []
        self._numbers: list[tuple[str, Reader, Any]] = []
        self._used = set(map(id, used))
        self._words: set[Any] = set()
        self._seen: set[int] = set()
        self._queue: deque[tuple[str, Any, tuple[Any, ...]]] = deque((n, r, ()) for n, r in roots.items())
        self._watched: set[Reader] = set()
        while self._queue and len(self._seen) < _MOST_OBJECTS:
            self._visit(*self._queue.popleft())

    def changed(self) -> str | None:
        """The name of a variable that no longer holds the same."""
        name = None
        try:
            for name, read, expected in self._objects:
                if read() is not expected():
                    return name
            for name, read, number in self._numbers:
                found = read()
                if found is not number and (type(found) is not type(number) or found != number):
                    return name
        except (LookupError, AttributeError, ValueError):
            return name
        return None

    def _visit(self, name: str, holder: Any, path: tuple[Any, ...]) -> None:
        if id(holder) in self._seen:
            return
        self._seen.add(id(holder))
        # shardwise's own numbers, such as a learning rate, reach a program anew in each run.
        is_ours = _is_ours(type(holder))
        for label, key, read in self._entries(name, holder):
            value, here = read(), (*path, (label, read))
            if isinstance(value, DistTensor | np.ndarray):
                if id(value) in self._used:
                    self.names.setdefault(id(value), label)
                    self._watch(here)
            elif isinstance(value, bool) or (
                isinstance(value, _NUMBERS) and key in self._words and not is_ours
            ):
                self._numbers.append((label, read, value))
                self._watch(path)
            elif not isinstance(value, (*_NUMBERS, ModuleType, type)):
                self._queue.append((label, value, here))

    def _watch(self, path: tuple[Any, ...]) -> None:
        for label, read in path:
            if read not in self._watched:
                self._watched.add(read)
                self._objects.append((label, read, _reference(read())))

    def _entries(self, name: str, holder: Any) -> Iterator[tuple[str, Any, Reader]]:
        if isinstance(holder, FunctionType):
            if not _is_ours(holder):
                yield from self._variables(holder)
            self._follow(name, getattr(holder, "__wrapped__", None))
        elif isinstance(holder, MethodType):
            self._follow(name, holder.__func__)
            yield "self", None, functools.partial(getattr, holder, "__self__")
        elif isinstance(holder, functools.partial):
            for part in (holder.func, holder.args, holder.keywords):
                self._follow(name, part)
        elif isinstance(holder, dict):
            for key in holder:
                word = key if isinstance(key, str) else None
                yield f"{name}[{key!r}]", word, functools.partial(holder.__getitem__, key)
        elif isinstance(holder, list | tuple):
            if holder and not isinstance(holder[0], _NUMBERS[:-1]) or len(holder) <= 4:
                for index in range(len(holder)):
                    yield f"{name}[{index}]", index, functools.partial(holder.__getitem__, index)
        elif isinstance(attributes := getattr(holder, "__dict__", None), dict):
            for word in [*filter(self._is_name, self._words), "__call__", "forward"]:
                method = inspect.getattr_static(type(holder), word, None)
                if isinstance(method, FunctionType):
                    self._queue.appendleft((name, method, ()))
            for key in attributes:
                yield f"{name}.{key}", key, functools.partial(attributes.__getitem__, key)

    def _variables(self, function: FunctionType) -> Iterator[tuple[str, Any, Reader]]:
        code, scope = function.__code__, function.__globals__
        words = set(_words_in(code))
        self._words |= words | set(code.co_freevars)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            read = functools.partial(getattr, cell, "cell_contents")
            if _is_filled(read):
                yield name, name, read
        for name in sorted(filter(self._is_name, words)):
            if name in scope:
                yield name, name, functools.partial(scope.__getitem__, name)

    def _follow(self, name: str, value: Any) -> None:
        if value is not None:
            self._queue.appendleft((name, value, ()))

    @staticmethod
    def _is_name(word: Any) -> bool:
        return isinstance(word, str) and word.isidentifier()


def _words_in(code: CodeType) -> Iterator[Any]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)
        elif isinstance(constant, str | int):
            yield constant


def _is_ours(definition: Any) -> bool:
    package, _, rest = (definition.__module__ or "").partition(".")
    return package == "numpy" or (package == "shardwise" and not rest.startswith("examples"))


def _is_filled(read: Reader) -> bool:
    try:
        read()
    except ValueError:
        return False
    return True


def _reference(value: Any) -> Reader:
    """A tensor is not kept alive just to be compared."""
    return weakref.ref(value) if isinstance(value, DistTensor) else lambda: value
