"""a[key], a[key] = value, iteration and `.flat`."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwise.errors import DTypeError, IndexingError
from shardwise.numpy.arrays import Distributed, Scalar, Small, edit, from_numpy, from_tensor, plain
from shardwise.numpy.creation import array
from shardwise.numpy.dispatch import LAZY, Operands, holds_tensors
from shardwise.numpy.views import View
from shardwise.ops.placement import is_held
from shardwise.ops.shape.axes import check_broadcast
from shardwise.runtime.cache import CACHED_RESULTS, frozen
from shardwise.runtime.operands import SCALAR_TYPES, replicated

_BASIC = frozenset({int, slice, type(None), type(...)} | {np.dtype(code).type for code in "bBhHiIlLqQ"})
_LONGEST_FETCH = 2**16

_selections: dict[Any, tuple[View, bool]] = {}


def _selection(a: Distributed, key: Any) -> tuple[Any, bool] | None:
    """The view for a basic key, and whether the key names one element. None for any other key."""
    entries = key if type(key) is tuple else (key,)
    if not _BASIC.issuperset(map(type, entries)):
        if not all(type(e) in _BASIC or (type(e) is Scalar and e.dtype.kind in "iu") for e in entries):
            return None
        entries = tuple(operator.index(e) if type(e) is Scalar else e for e in entries)
    view = a._chain()
    try:
        return _selections[cache_key := (view, frozen(entries))]
    except KeyError:
        pass
    except TypeError:
        cache_key = None
    has_dots = any(entry is ... for entry in entries)
    found = view.select(lambda probe: probe[entries if has_dots else (*entries, ...)])
    result = found, not found.shape and not has_dots
    if cache_key is not None:
        if len(_selections) >= CACHED_RESULTS:
            _selections.clear()
        _selections[cache_key] = result
    return result


def _advanced(key: Any) -> tuple[Any, ...]:
    entries = key if type(key) is tuple else (key,)
    return tuple(array(e) if type(e) in (list, tuple) and holds_tensors(e) else e for e in entries)


def getitem(a: Distributed, key: Any) -> Any:
    if selection := _selection(a, key):
        view, is_element = selection
        return from_tensor(view.read(a._base.tensor)) if is_element else a._through(view)
    return Operands((a, _advanced(key)), {}).call(operator.getitem)


def setitem(a: Distributed, key: Any, value: Any) -> None:
    selection = _selection(a, key)
    # After `a[key] += x`, Python assigns the view to itself.
    if (
        selection
        and type(value) is Distributed
        and value._base is a._base
        and selection[0].is_same(value._view)
    ):
        a._written()
        return
    if type(value) in (list, tuple) and holds_tensors(value):
        value = array(value)
    if selection is None:

        def change(target: Any) -> None:
            operator.setitem(target, *Operands((_advanced(key), value), {}).args)

        edit(a, change)
        return
    view, base = selection[0], a._written()
    if type(value) not in SCALAR_TYPES:
        (value,) = Operands((value,), {}).args
    if 0 in view.shape:
        check_broadcast(np.shape(value)[-len(view.shape) :], view.shape)
    else:
        view.write(base, value)


def getitem_of_small(a: Small, key: Any) -> Any:
    if type(key) in _BASIC or (type(key) is tuple and _BASIC.issuperset(map(type, key))):
        return np.ndarray.__getitem__(a, key)
    entries = key if type(key) is tuple else (key,)
    arrays = [entry for entry in entries if type(entry) in LAZY and entry.ndim]
    if arrays and is_held(a.dtype):
        return Operands((replicated(plain(a), arrays[0].mesh), entries), {}).call(operator.getitem)
    if any(type(entry) is Scalar and entry.dtype.kind in "iu" for entry in entries):
        key = tuple(entry._number() if type(entry) is Scalar else entry for entry in entries)
    result = np.ndarray.__getitem__(a, key)
    return (
        from_numpy(plain(result)) if type(result) is Small and not np.may_share_memory(result, a) else result
    )


def rows(a: Distributed) -> Iterator[Any]:
    if not a.ndim:
        raise DTypeError("iteration over a 0-d array")
    return (a[row] for row in range(len(a))) if a.ndim > 1 else _elements(a)


def _elements(a: Distributed) -> Iterator[Any]:
    """In C order. They are fetched in runs, which grow for as long as the loop does not write to `a`."""
    position, length = 0, 8
    while position < a.size:
        writes, length = a._base.writes, min(2 * length, _LONGEST_FETCH)
        for element in a.reshape(-1)[position : position + length].numpy():
            yield element
            position += 1
            if a._base.writes != writes:
                length = 1
                break


class Flat:
    """What `.flat` gives."""

    def __init__(self, base: Distributed) -> None:
        self.base, self._elements = base, _elements(base)

    def __iter__(self) -> Flat:
        return self

    def __next__(self) -> Any:
        return next(self._elements)

    def __len__(self) -> int:
        return self.base.size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.copy(), dtype)

    def copy(self) -> Any:
        return self.base.flatten()

    def _element(self, position: Any) -> tuple[Any, ...]:
        if not -len(self) <= position < len(self):
            raise IndexingError(f"index {position} is out of bounds for size {len(self)}")
        return np.unravel_index(position % len(self), self.base.shape)

    def __getitem__(self, key: Any) -> Any:
        return self.base[self._element(key)] if isinstance(key, int | np.integer) else self.copy()[key].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, int | np.integer):
            self.base[self._element(key)] = value
            return
        value = value.copy() if type(value) is Flat else value
        elements = self.copy()
        if type(value) not in SCALAR_TYPES:
            # Too few values are repeated, and too many cut off.
            value, shape = array(value).ravel(), elements[key].shape
            value = value.reshape(shape) if value.size == np.prod(shape) else np.resize(value, shape)
        elements[key] = value
        self.base[...] = elements.reshape(self.base.shape)
