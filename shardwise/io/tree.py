"""Nested state as JSON, with a dotted name in place of each tensor or array."""

from __future__ import annotations

import base64
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardwise.backend.devices import device_of
from shardwise.backend.dtypes import bfloat16
from shardwise.errors import ArgumentError, DTypeError
from shardwise.io.errors import FormatError
from shardwise.io.safetensors import METADATA
from shardwise.runtime.tensor import DistTensor

# Readers in other languages round larger JSON integers.
_EXACT_INTEGERS = 2**53


def encode(state: Any) -> tuple[Any, dict[str, Any]]:
    """The JSON form of a dict, and its tensors and arrays by name."""
    if not isinstance(state, Mapping):
        raise DTypeError(
            f"the state is a dict, as in sw.save(path, {{'x': x}}), not a {type(state).__name__}"
        )
    leaves: dict[str, Any] = {}
    return _encoded(state, (), leaves), leaves


def _encoded(value: Any, keys: tuple[Any, ...], leaves: dict[str, Any]) -> Any:
    kind, name = type(value), ".".join(map(str, keys))
    if value is None or kind in (bool, str, np.str_):
        return value
    if kind is int:
        return value if abs(value) <= _EXACT_INTEGERS else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is complex:
        return {"complex": [repr(value.real), repr(value.imag)]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, list | tuple):
        items = [_encoded(item, (*keys, index), leaves) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        pairs = [(_key(key, keys), _encoded(item, (*keys, key), leaves)) for key, item in value.items()]
        return {"dict": dict(pairs)} if all(isinstance(key, str) for key in value) else {"items": pairs}
    tag = _array_tag(value, name)
    if name in leaves or name == METADATA:
        raise ArgumentError(f"the dotted name {name!r} is taken by another entry; change one of the keys")
    if re.search("[\ud800-\udfff]", name):
        raise ArgumentError(
            f"the name {name!r} is not valid Unicode, so it could not be read back; change it"
        )
    leaves[name] = value
    return {tag: name}


def _key(key: Any, keys: tuple[Any, ...]) -> Any:
    arrays: dict[str, Any] = {}
    encoded = _encoded(key.item() if isinstance(key, np.generic) else key, (*keys, key), arrays)
    if arrays:
        raise DTypeError(f"the key {key!r} is not a plain value; use strings, numbers or tuples of them")
    return encoded


def _array_tag(value: Any, name: str) -> str:
    if isinstance(value, DistTensor):
        return "tensor"
    is_array = isinstance(value, np.ndarray | np.generic) or device_of(value) != "cpu"
    if not is_array or isinstance(value, np.ma.MaskedArray):
        raise DTypeError(
            f"{name!r} is a {type(value).__name__}; a checkpoint holds tensors, arrays, numbers, strings, "
            "bytes, None, and dicts, lists and tuples of those"
        )
    if value.dtype.kind not in "biufc" and value.dtype != bfloat16:
        raise DTypeError(f"{name!r} is an array of dtype {value.dtype}; save numbers, or use .tolist()")
    return "scalar" if isinstance(value, np.generic) else "array"


def decode(node: Any, fetch: Callable[[str, str], Any]) -> Any:
    """The state. `fetch(tag, name)` gives each "tensor", "array" and "scalar"."""
    if isinstance(node, list):
        return [decode(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    match list(node.items()):
        case [("dict", dict(entries))]:
            return {key: decode(item, fetch) for key, item in entries.items()}
        case [("items", list(pairs))]:
            return dict(decode(pairs, fetch))
        case [("tuple", list(items))]:
            return tuple(decode(items, fetch))
        case [("int", str(digits))]:
            return int(digits, 16)
        case [("float", str(text))]:
            return float(text)
        case [("complex", [str(real), str(imaginary)])]:
            return complex(float(real), float(imaginary))
        case [("bytes", str(text))]:
            return base64.b64decode(text)
        case [("tensor" | "array" | "scalar" as tag, str(name))]:
            return fetch(tag, name)
    raise FormatError(f"the saved state is corrupt: {node!r:.80} is not a value")
