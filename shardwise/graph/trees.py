"""Taking nested arguments and results apart, and putting them together again."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from shardwise.ops.nn.embedding import RowGradient
from shardwise.runtime.tensor import DistTensor

_LEAF = "leaf"


class _Fixed:
    """Anything but a leaf or a container. Equal to another if a function could not tell them apart."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        # As text, 0.0 differs from -0.0 and NaN equals itself.
        self.key = (type(value), repr(value) if isinstance(value, float | slice) else value)
        if type(value).__hash__ is None:
            self.key = (type(value), repr(value) if isinstance(value, slice | set) else id(value))

    def __eq__(self, other: object) -> bool:
        return type(other) is _Fixed and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


def flatten(tree: Any, kinds: Any = DistTensor) -> tuple[list[Any], Any]:
    """The objects of `kinds` in tuples, lists, dicts and dataclasses; and a hashable record of the rest."""
    leaves: list[Any] = []
    return leaves, _structure(tree, kinds, leaves)


def _structure(tree: Any, kinds: Any, leaves: list[Any]) -> Any:
    if type(tree) is RowGradient:
        if tree.lookups:
            return RowGradient, tree._spec, (_structure(tree.lookups, kinds, leaves),)
        tree = tree.detach()
    if isinstance(tree, kinds):
        leaves.append(tree)
        return _LEAF
    if tree is None:
        return None
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_make")):
        return kind, None, tuple([_structure(item, kinds, leaves) for item in tree])
    if kind is dict or kind is OrderedDict:
        return kind, tuple(tree), tuple([_structure(item, kinds, leaves) for item in tree.values()])
    if dataclasses.is_dataclass(kind):
        names, before = tuple(field.name for field in dataclasses.fields(kind)), len(leaves)
        items = tuple([_structure(getattr(tree, name), kinds, leaves) for name in names])
        if len(leaves) > before or kind.__hash__ is None:
            return kind, names, items
    return _Fixed(tree)


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is _LEAF:
        return next(leaves)
    if structure is None:
        return None
    if type(structure) is _Fixed:
        return copy.copy(structure.value) if type(structure.value).__hash__ is None else structure.value
    kind, names, children = structure
    items = [unflatten(child, leaves) for child in children]
    if names is None:
        return getattr(kind, "_make", kind)(items)
    if kind is RowGradient:
        return RowGradient(items[0], names)
    if issubclass(kind, dict):
        return kind(zip(names, items, strict=True))
    made = object.__new__(kind)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(made, name, item)
    return made


def mapped(change: Callable[[Any], Any], tree: Any, kinds: Any) -> Any:
    """`tree` with its objects of `kinds` changed; itself if it has none."""
    leaves, structure = flatten(tree, kinds)
    return unflatten(structure, map(change, leaves)) if leaves else tree
