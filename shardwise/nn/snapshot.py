"""What a function can reach, kept so that it can run again as it did. Tensors share their memory with it."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from shardwise.nn.module import Module
from shardwise.runtime.access import contents_of, leaf_slot_of, restore
from shardwise.runtime.tape import Slot
from shardwise.runtime.tensor import DistTensor

# Longer containers hold data sets and logs, and would take long to go through in every call.
_MOST_ITEMS = 1024

Contents = tuple[Any, ...]


class _Place(NamedTuple):
    read: partial[Contents]
    write: Callable[[Contents], None]
    kept: Contents
    is_state: bool
    """Whether it is a tensor, or a module's attributes."""


class Snapshot:
    """Of the arguments, and of the function's module or object, closure and global variables."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self.leaves: set[Slot | None] = set()
        """The slots of the parameters in it."""
        self._places: list[_Place] = []
        inner = function.func if isinstance(function, partial) else function
        owner = type(getattr(inner, "__self__", inner))
        self._own_code = {"__main__", owner.__module__, getattr(inner, "__module__", "")} - {"builtins"}
        """The Python modules whose objects and global variables count, unlike a library's."""
        stack, seen = [function, arguments], set()
        while stack:
            node = stack.pop()
            if id(node) not in seen:
                seen.add(id(node))
                stack += self._enter(node)

    def settle(self) -> None:
        """After the first run, leave out what it changed for good."""
        places, self._places = self._places, []
        for place in places:
            now = place.read()
            if _are_same(now, place.kept):
                self._places.append(place)
            # Anything else that the function changes counts or logs its calls.
            elif place.is_state or any(isinstance(v, DistTensor | np.ndarray) for v in (*now, *place.kept)):
                self._places.append(place._replace(kept=_with_first_values(place, now)))

    @contextmanager
    def restored(self) -> Iterator[None]:
        present = [place.read() for place in self._places]
        self._put([place.kept for place in self._places])
        try:
            yield
        finally:
            self._put(present)

    def _put(self, wanted: list[Contents]) -> None:
        for place, contents in zip(self._places, wanted, strict=True):
            if not _are_same(place.read(), contents):
                place.write(contents)

    def _keep(self, read: Any, write: Any, *where: Any, is_state: bool = False) -> Contents:
        self._places.append(_Place(partial(read, *where), partial(write, *where), read(*where), is_state))
        return self._places[-1].kept

    def _enter(self, node: Any) -> Contents:
        """Keep what may change in `node`, and give what is inside it."""
        if isinstance(node, DistTensor):
            self._keep(contents_of, restore, node, is_state=True)
            self.leaves.add(leaf_slot_of(node))
        elif isinstance(node, Module):
            return type(node).forward, *self._keep(_items, _set_items, vars(node), is_state=True)
        elif isinstance(node, tuple | list | dict):
            if len(node) <= _MOST_ITEMS and isinstance(node, dict):
                return self._keep(_items, _set_items, node)
            if len(node) <= _MOST_ITEMS:
                return node if isinstance(node, tuple) else self._keep(tuple, _set_list, node)
        elif isinstance(node, FunctionType):
            return self._enter_function(node)
        elif isinstance(node, CellType):
            return self._keep(_cell, _set_cell, node)
        elif isinstance(node, MethodType):
            return node.__self__, node.__func__
        elif isinstance(node, partial):
            return node.func, node.args, node.keywords
        elif hasattr(node, "__dict__") and not isinstance(node, type) and self._is_record(node):
            return (vars(node),)
        return ()

    def _is_record(self, node: Any) -> bool:
        if type(node).__module__.startswith("shardwise."):
            return hasattr(node, "__wrapped__")
        is_own = type(node).__module__ in self._own_code
        return is_own or isinstance(node, SimpleNamespace) or dataclasses.is_dataclass(node)

    def _enter_function(self, function: FunctionType) -> Contents:
        inside = [*(function.__closure__ or ()), function.__defaults__]
        if function.__module__ in self._own_code and not function.__module__.startswith("shardwise."):
            variables = function.__globals__
            for name in function.__code__.co_names:
                if name in variables:
                    inside += self._keep(_variable, _set_variable, variables, name)
        return tuple(inside)


def _with_first_values(place: _Place, now: Contents) -> Contents:
    """What was missing or None has been made on first use, and might not come out the same again."""
    if place.read.func is _items:
        earlier = {key: value for key, value in _pairs(place.kept) if value is not None}
        return _items(dict(_pairs(now)) | earlier)
    is_variable = place.read.func in (_cell, _variable)
    return now if is_variable and all(value is None for value in place.kept) else place.kept


def _are_same(first: Contents, second: Contents) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _items(mapping: dict[Any, Any]) -> Contents:
    return *mapping, *mapping.values()


def _pairs(contents: Contents) -> Iterator[tuple[Any, Any]]:
    return zip(contents[: len(contents) // 2], contents[len(contents) // 2 :], strict=True)


def _set_items(mapping: dict[Any, Any], contents: Contents) -> None:
    mapping.clear()
    for key, value in _pairs(contents):
        mapping[key] = value


def _set_list(items: list[Any], contents: Contents) -> None:
    items[:] = contents


def _cell(cell: CellType) -> Contents:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _set_cell(cell: CellType, contents: Contents) -> None:
    if contents:
        (cell.cell_contents,) = contents
    else:
        del cell.cell_contents


def _variable(variables: dict[str, Any], name: str) -> Contents:
    return (variables[name],) if name in variables else ()


def _set_variable(variables: dict[str, Any], name: str, contents: Contents) -> None:
    if contents:
        (variables[name],) = contents
    else:
        del variables[name]
