"""Which of NumPy's functions give views, so that a write to their result can be warned of."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.views import mark_view

_SELECTING = {np.split, np.array_split, np.hsplit, np.unstack, np.real, np.imag}
_RESHAPING = {np.reshape, np.ravel}
_REORDERING = {
    np.transpose, np.permute_dims, np.swapaxes, np.moveaxis, np.rollaxis, np.matrix_transpose, np.rot90,
    np.linalg.matrix_transpose, np.flip, np.flipud, np.fliplr, np.einsum,
}  # fmt: skip
_OF_SEVERAL = {np.atleast_1d, np.atleast_2d, np.atleast_3d}
_OTHERS = {np.squeeze, np.expand_dims, np.vsplit, np.dsplit, *_OF_SEVERAL}
GIVING_VIEWS = frozenset(_SELECTING | _RESHAPING | _REORDERING | _OTHERS)


def with_views(function: Any, args: tuple[Any, ...], options: dict[str, Any], result: Any) -> Any:
    """The result of one of `GIVING_VIEWS`, marked as NumPy would have it."""
    parent = _viewed(function, args, options)
    for part in result if isinstance(result, (list, tuple)) else (result,):
        if type(part) is not DistTensor or part is parent:
            continue
        part._view = None
        if parent is not None and function in _REORDERING:
            transposed(part, parent)
        elif parent is not None:
            mark_view(part, parent, function in _SELECTING)
    return result


def transposed(result: DistTensor, parent: DistTensor) -> DistTensor:
    view: Any = mark_view(result, parent)._view
    view.is_transposed = view.is_transposed or len(result._spec.shape) > 1
    return result


def _viewed(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> DistTensor | None:
    first = args[0] if args else next(iter(options.values()))
    if function is np.einsum:
        if len(args) != 2 or not isinstance(first, str):
            return None
        given, arrow, kept = first.replace(" ", "").partition("->")
        sums = set(given) != set(kept) if arrow else len(set(given)) < len(given)
        first = None if sums else args[1]
    elif function in _OF_SEVERAL and len(args) > 1:
        return None
    if type(first) is not DistTensor:
        return None
    if function in _RESHAPING:
        order = args[-1] if args and type(args[-1]) is str else options.get("order", "C")
        if options.get("copy") or (order == "F") != (first._view is not None and first._view.is_transposed):
            return None
    return first
