"""What a function can see besides its arguments: its variables, and the objects that they lead to."""

from __future__ import annotations

import dis
import gc
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from shardwise.runtime.tensor import DistTensor

_NUMBERS = (int, float, complex, str, np.generic, type(None))
_MOST_OBJECTS = 20_000
_LONGEST_LIST_OF_SETTINGS = 8

Reader = Callable[[], Any]


class _Word(NamedTuple):
    """A variable, attribute or constant key that code uses."""

    key: Any
    is_global: bool
    is_in_increment: bool


class _Variable(NamedTuple):
    name: str
    key: Any
    """How code would refer to it: a name, or a constant index."""
    read: Reader
    value: Any
    holder: _Variable | None

    def is_unchanged(self) -> bool:
        try:
            found = self.read()
        except (LookupError, ValueError):
            return False
        if type(self.value) is weakref.ref:
            return found is self.value()
        alike = isinstance(found, _NUMBERS) and type(found) is type(self.value)
        return found is self.value or (alike and found == self.value)


class Surroundings:
    """A program stays valid while the variables that it may depend on hold what they did before tracing.

    Those are the ways to each tensor and array that it used, flags such as `training`, and the numbers,
    strings and arrays that the function's code names, except for counters that it only adds to.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self.names: dict[int, str] = {}
        """How the function reaches each used object, by id."""
        self._variables: list[_Variable] = []
        self._words: set[Any] = {"__call__", "forward"}
        self._read_words: set[Any] = set()
        self._classes: set[type] = set()
        self._queue: deque[tuple[str, Any, _Variable | None]] = deque((n, r, None) for n, r in roots.items())
        seen: dict[int, Any] = {}
        while self._queue and len(seen) < _MOST_OBJECTS:
            name, holder, variable = self._queue.popleft()
            if id(holder) not in seen:
                seen[id(holder)] = holder
                self._visit(name, holder, variable)
            if not self._queue:
                self._queue += [("", method, None) for method in self._methods() if id(method) not in seen]

    def narrow(self, used: Sequence[Any]) -> None:
        """After tracing, keep only the variables that matter."""
        wanted, kept = set(map(id, used)), {}
        for variable in self._variables:
            value = variable.value() if type(variable.value) is weakref.ref else variable.value
            if id(value) in wanted:
                known = self.names.get(id(value), variable.name)
                self.names[id(value)] = min(known, variable.name, key=lambda name: "._" in name)
            elif not isinstance(value, bool) and not self._is_setting(variable):
                continue
            link: _Variable | None = variable
            while link is not None and id(link) not in kept:
                kept[id(link)], link = link, link.holder
        self._variables = list(kept.values())

    def changed(self) -> str | None:
        """The name of a variable that no longer holds the same."""
        return next((variable.name for variable in self._variables if not variable.is_unchanged()), None)

    def _is_setting(self, variable: _Variable) -> bool:
        if not isinstance(variable.value, (np.ndarray, *_NUMBERS)) or variable.key not in self._words:
            return False
        # An index such as 0 says little by itself: what counts is whether code reads the list.
        word = variable.holder.key if type(variable.key) is int and variable.holder else variable.key
        return variable.is_unchanged() or word in self._read_words

    def _visit(self, name: str, holder: Any, way: _Variable | None) -> None:
        # shardwise's own numbers, such as an optimizer's step counts, reach a program anew in each run.
        is_inside = isinstance(holder, dict | list | tuple) and way is not None and way.key is None
        for label, key, read in self._entries(name, holder):
            is_live = is_inside or (_is_library(type(holder)) and key.startswith("_"))
            if type(holder).__module__.startswith("shardwise.nn") and not is_live:
                self._words.add(key)
            value = read()
            # A tensor is not kept alive just to be compared.
            kept = weakref.ref(value) if isinstance(value, DistTensor) else value
            variable = _Variable(label, None if is_live else key, read, kept, way)
            if isinstance(value, (DistTensor, np.ndarray, *_NUMBERS)):
                self._variables.append(variable)
            elif not isinstance(value, ModuleType | type):
                self._queue.append((label, value, variable))

    def _entries(self, name: str, holder: Any) -> Iterator[tuple[str, Any, Reader]]:
        if isinstance(holder, MethodType):
            self._queue += [("self", holder.__self__, None), (name, holder.__func__, None)]
        elif isinstance(holder, partial):
            self._queue += [(name, part, None) for part in (holder.func, holder.args, holder.keywords)]
        elif isinstance(holder, dict):
            for key in holder:
                yield f"{name}[{key!r}]", key, partial(holder.__getitem__, key)
        elif isinstance(holder, list | tuple):
            if len(holder) <= _LONGEST_LIST_OF_SETTINGS or not isinstance(holder[0], _NUMBERS):
                for index in range(len(holder)):
                    yield f"{name}[{index}]", index, partial(holder.__getitem__, index)
        elif isinstance(attributes := getattr(holder, "__dict__", None), dict):
            if isinstance(holder, FunctionType) and not _is_library(holder):
                yield from self._variables_of(holder)
            self._classes.add(type(holder))
            for key in ["__wrapped__"] if "__wrapped__" in attributes else attributes:
                yield f"{name}.{key}", key, partial(attributes.__getitem__, key)

    def _variables_of(self, function: FunctionType) -> Iterator[tuple[str, Any, Reader]]:
        code, scope = function.__code__, function.__globals__
        words = _words_in(code)
        self._words.update(word.key for word in words)
        self._read_words.update(word.key for word in words if not word.is_in_increment)
        self._queue += [("default", value, None) for value in function.__defaults__ or ()]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # A cell is empty until its variable is first assigned.
            if gc.get_referents(cell):
                yield name, name, partial(getattr, cell, "cell_contents")
        for name in dict.fromkeys(word.key for word in words if word.is_global):
            if name in scope:
                yield name, name, partial(scope.__getitem__, name)

    def _methods(self) -> Iterator[FunctionType]:
        """Of the classes met so far, those that the code met so far may call."""
        for kind in self._classes:
            for base in inspect.getmro(kind):
                for name, member in vars(base).items():
                    member = member.fget if isinstance(member, property) else member
                    if name in self._words and isinstance(member, FunctionType):
                        yield member


@lru_cache(maxsize=1024)
def _words_in(code: CodeType) -> tuple[_Word, ...]:
    words: list[_Word] = []
    steps = [(step, step.positions and step.positions.lineno) for step in dis.get_instructions(code)]
    increments = {line for step, line in steps if step.argrepr == "+="}
    for step, line in steps:
        if isinstance(step.argval, CodeType):
            words += _words_in(step.argval)
        elif step.opname.startswith(("LOAD_", "STORE_ATTR")) and isinstance(step.argval, str | int):
            words.append(_Word(step.argval, step.opname == "LOAD_GLOBAL", line in increments))
    return tuple(dict.fromkeys(words))


def _is_library(definition: Any) -> bool:
    package, _, rest = (definition.__module__ or "").partition(".")
    return package == "numpy" or (package == "shardwise" and not rest.startswith("examples"))
