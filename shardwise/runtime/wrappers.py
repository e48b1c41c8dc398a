"""How the arrays of `shardwise.numpy`, which lies above the ops, reach them as tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise.layout import ProcessMesh
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import leaves, mapped


class Wrapper:
    """An array that stands for a tensor."""

    __slots__ = ()

    def _read(self, beside: ProcessMesh | None = None) -> Any:
        """Its present value. An array that has no mesh of its own takes `beside`."""
        raise NotImplementedError

    def _wrap(self, result: DistTensor) -> Any:
        """A result that was computed from it, as an array of the same family."""
        raise NotImplementedError


_MAY_WRAP = (Wrapper, list, tuple, dict)


def unwrapped(tree: Any) -> Any:
    """With a tensor in the place of each wrapper."""
    meshes = [x.mesh for x in leaves(tree, DistTensor | Wrapper) if not isinstance(x, np.ndarray)]
    return mapped(lambda array: array._read(meshes[0] if meshes else None), tree, Wrapper)


def taking_wrappers(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of tensors that also takes wrappers, and then returns them."""

    @functools.wraps(function)
    def taking(*args: Any, **options: Any) -> Any:
        for value in (*args, *options.values()) if options else args:
            if type(value) is not DistTensor and isinstance(value, _MAY_WRAP):
                break
        else:
            return function(*args, **options)
        if not (found := leaves((args, options), Wrapper) if Wrapper.__subclasses__() else None):
            return function(*args, **options)
        args, options = unwrapped((args, options))
        return mapped(found[0]._wrap, function(*args, **options), DistTensor)

    return taking
