"""The ops behind the optimizers: updates in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise.backend.devices import Array
from shardwise.kernels.reference import optimizer
from shardwise.layout import DistAttr, Shape
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import Function


def _update_signature(grad: Shape, ids: Shape | None, numbers: Shape, *changed: Shape | None) -> Signature:
    axes = tuple(range(len(changed[0] or ())))
    outputs = tuple(None if shape is None else axes for shape in changed)
    given = (axes, None) if ids is None else (axes, axes[:1])
    return Signature((*given, (None,), *outputs), outputs, changed)


def _update_op(name: str, rule: Callable[..., None], states: int) -> Function:
    """(grad, ids, numbers, param, remainder, *state) -> the new (param, remainder, *state).

    With `ids`, `grad` has a row for each, and other rows stay as they are.
    """

    def kernel(grad: Array, ids: Any, numbers: Array, param: Array, *state: Any, site: Site) -> Any:
        if ids is None:
            optimizer.update(param, grad, numbers, *state, rule=rule)
        else:
            optimizer.update_rows(param, grad, numbers, *state, rule=rule, ids=ids, first=site.box[0].start)
        return param, *state

    return Function(
        name,
        _update_signature,
        kernel,
        dtype=lambda *inputs: tuple(None if value is None else value.dtype for value in inputs[3:]),
        overwrites=tuple(range(3, 5 + states)),
    )


sgd_update = _update_op("sgd_update", optimizer.sgd, states=1)
adamw_update = _update_op("adamw_update", optimizer.adamw, states=2)

sum_of_squares = Function(
    "sum_of_squares", "...->", optimizer.sum_of_squares, dtype=lambda _: np.dtype(np.float64)
)


def split_further(attr: DistAttr, shape: Shape, dims: tuple[int, ...]) -> DistAttr:
    """With `dims` on the first axis that they cut about evenly: early axes have contiguous parts."""
    mapping, count = list(attr.dims_mapping), attr.mesh.count(dims)
    lengths = [length / attr.part_count(axis) for axis, length in enumerate(shape)]
    even = (axis for axis, length in enumerate(lengths) if length >= 8 * count or length % count == 0)
    mapping[next(even, lengths.index(max(lengths)))] += dims
    return attr.with_mapping(mapping)
