"""Tensors inside tuples, lists and dicts, and inside the objects that the caller `opens`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Opens = Callable[[Any], bool] | None
Path = tuple[Any, ...]


def children(node: Any, opens: Opens = None) -> Iterable[tuple[Any, Any]]:
    if opens is not None and opens(node):
        names = vars(node) if hasattr(node, "__dict__") else getattr(node, "__slots__", ())
        return [(name, getattr(node, name, None)) for name in names]
    if isinstance(node, Mapping):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def walk(tree: Any, opens: Opens = None, path: Path = (), around: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every node under each of its paths, parents first. References back up are skipped."""
    yield path, tree
    for key, child in children(tree, opens):
        if child is not tree and id(child) not in around:
            yield from walk(child, opens, (*path, key), (*around, id(tree)))


def leaves(tree: Any, kind: Any, opens: Opens = None) -> list[Any]:
    """Each object of that kind, once."""
    return list({id(node): node for _, node in walk(tree, opens) if isinstance(node, kind)}.values())


def mapped(change: Callable[[Any], Any], tree: Any, kind: Any, opens: Opens = None) -> Any:
    """`tree` with its objects of that kind changed. Parts that hold none are not copied."""
    if isinstance(tree, kind):
        return change(tree)
    old = dict(children(tree, opens))
    new = {key: mapped(change, child, kind, opens) for key, child in old.items()}
    if all(new[key] is child for key, child in old.items()):
        return tree
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(new.values())
    if isinstance(tree, Mapping):
        return new
    twin = copy.copy(tree)
    for name, child in new.items():
        object.__setattr__(twin, name, child)
    return twin
