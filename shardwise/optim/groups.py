"""Parameter groups: some of an optimizer's parameters, with settings of their own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from shardwise.errors import ArgumentError
from shardwise.optim.gradients import entries, named
from shardwise.runtime.tensor import DistTensor


def grouped(params: Any) -> tuple[dict[str, DistTensor], list[dict[str, Any]]]:
    """All parameters by name, and each group's own settings, with its parameters' names under "params"."""
    given = entries(params)
    if not any(isinstance(entry, Mapping) for entry in given):
        given = [{"params": given}]
    if not all(isinstance(entry, Mapping) and "params" in entry for entry in given):
        raise ArgumentError('parameter groups are a list of dicts, each like {"params": [...], "lr": 0.1}')
    members = [entries(group["params"]) for group in given]
    by_name = named([entry for listed in members for entry in listed])
    names, taken = {id(param): name for name, param in by_name.items()}, set()
    groups = []
    for group, listed in zip(given, members, strict=True):
        own = list(
            dict.fromkeys(names[id(entry[1] if isinstance(entry, tuple) else entry)] for entry in listed)
        )
        if twice := [name for name in own if name in taken]:
            raise ArgumentError(f"parameter {twice[0]} is in two groups; leave it out of one")
        taken.update(own)
        groups.append({**group, "params": own})
    return by_name, groups


class Group(MutableMapping[str, Any]):
    """A view of one group. A setting that it was never given is the optimizer's present one."""

    def __init__(self, optimizer: Any, index: int) -> None:
        self._optimizer, self._index = optimizer, index

    def _all(self) -> dict[str, Any]:
        found = self._optimizer._settings_of(self._optimizer._groups[self._index])
        return found | {"params": [self._optimizer._params[name] for name in found["params"]]}

    def __getitem__(self, key: str) -> Any:
        return self._all()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def __setitem__(self, key: str, value: Any) -> None:
        self._change(key, {key: value})

    def __delitem__(self, key: str) -> None:
        self._change(key, {})

    def _change(self, key: str, entry: dict[str, Any]) -> None:
        if key == "params":
            raise ArgumentError("a group's parameters are fixed; make a new optimizer")
        # A new list, because the planners put the old one back.
        groups = list(self._optimizer._groups)
        groups[self._index] = {
            name: value for name, value in groups[self._index].items() if name != key
        } | entry
        self._optimizer._check_group(groups[self._index])
        self._optimizer._groups = groups

    def __repr__(self) -> str:
        return repr(self._all())
