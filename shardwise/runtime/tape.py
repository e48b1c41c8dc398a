"""What the forward pass leaves behind for `backward`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.layout import TensorSpec

_clock = itertools.count()


class Node:
    """One recorded call. Every rank records the same ones in the same order."""

    __slots__ = ("gradient", "inputs", "name", "order", "outputs")

    def __init__(
        self,
        name: str,
        gradient: Callable[[Any], Any],
        inputs: list[Slot | None],
        outputs: tuple[TensorSpec | None, ...],
    ) -> None:
        self.name = name
        self.gradient: Callable[[Any], Any] | None = gradient
        """From the outputs' gradients to the inputs'. Dropped after use, with the tensors it holds."""
        self.inputs = inputs
        self.outputs = outputs
        self.order = next(_clock)


class Slot:
    """Where a tensor's gradient goes: to an output of a node or, for a leaf, to `grad`."""

    __slots__ = ("grad", "grad_dtype", "index", "node", "spec")

    def __init__(self, spec: TensorSpec, node: Node | None = None, index: int = 0) -> None:
        self.spec = spec
        self.node = node
        self.index = index
        self.grad: Any = None
        self.grad_dtype: np.dtype = spec.dtype


@dataclass(frozen=True)
class Accumulable:
    """A gradient that can also be added straight onto an earlier one, with no temporary of its size."""

    compute: Callable[[], Any]
    add_to: Callable[[Any], Any | None]
    """The sum, which may reuse the argument's memory; None if that takes traffic or another dtype."""

    def __call__(self) -> Any:
        return self.compute()
