"""A Call is an op worked out for given input specs: what moves, which kernel runs, and what comes out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import array_module, require_device, require_ufunc
from shardwise.backend.dtypes import is_inexact
from shardwise.comm import timeline
from shardwise.comm.execute import Route
from shardwise.comm.plan import Transfer, plan_transfer, transfer_cost
from shardwise.comm.world import rank, require_in_world
from shardwise.errors import UsageError
from shardwise.kernels.cuda.promotion import with_numpy_dtypes
from shardwise.layout import Box, DistAttr, Shape, TensorSpec, box_shape

if TYPE_CHECKING:
    from shardwise.runtime.op import Op

# Below this size, a new block costs less than finding out whether an old one may be overwritten.
OVERWRITTEN_FROM_BYTES = 32 * 1024


@dataclass(frozen=True, eq=False)
class Site:
    """Where a kernel's blocks lie in their tensors. Entries for absent tensors are None."""

    rank: int
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    input_boxes: tuple[Any, ...]
    output_boxes: tuple[Any, ...]

    @property
    def box(self) -> Box:
        """Of the first output."""
        return self.output_boxes[0]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of the first output's block."""
        return box_shape(self.output_boxes[0])


class Call:
    """Making a Call is pure. It looks at this process's rank only when it first runs."""

    def __init__(
        self,
        op: Op,
        label: str,
        inputs: tuple[TensorSpec | None, ...],
        ready: tuple[TensorSpec | None, ...],
        transfers: tuple[tuple[int, Transfer], ...],
        outputs: tuple[TensorSpec | None, ...],
        reduce_first: tuple[int, DistAttr] | None = None,
    ) -> None:
        self.op = op
        self.label = label
        """The op's name in the log."""
        self.inputs = inputs
        self.ready = ready
        """The inputs as the rule wants them."""
        self.transfers = transfers
        """By input, in the order they run."""
        self.outputs = outputs
        self.reduce_first = reduce_first
        """An input that must take this reduced layout in place, after which the op is worked out again."""
        self.cost = sum(transfer_cost(transfer) for _, transfer in transfers)
        self.output: Any = outputs[0]
        self.differentiable = [at for at, spec in enumerate(outputs) if spec and is_inexact(spec.dtype)]
        """The outputs that can have a gradient."""
        self.kernel: Callable[..., Any] | None = None
        """Bound to this rank; None until the first run, and on ranks that hold no output."""
        self.direct: Callable[..., Any] | None = None
        """The kernel, where running the call is nothing more than that."""
        self._routes: list[tuple[int, Route, Shape | None]] | None = None
        self._checked = False
        self._lone_kernel: Callable[..., Any] | None = None
        """The kernel, where it gives one block and overwrites none."""

    def run(
        self, blocks: list[Any], attrs: dict[str, Any], donated: Sequence[int] = (), source: str | None = None
    ) -> list[Any]:
        """The outputs' blocks. Entries of `blocks` are replaced by their resharded forms.

        The memory of the inputs in `donated` may be written to.
        """
        routes = self._bind() if self._routes is None else self._routes
        for index, route, view in routes:
            if view is not None:
                blocks[index] = blocks[index].reshape(-1)[: math.prod(view)].reshape(view)
            blocks[index] = route.run(blocks[index], self.label, source)
        if self.kernel is None:
            return [None] * len(self.outputs)
        if timeline.recordings:
            return timeline.timed(partial(self._compute, blocks, attrs, donated), self.label, source)
        return self._compute(blocks, attrs, donated)

    def shortcut(self, attrs: dict[str, Any]) -> Callable[..., Any] | None:
        """`run` as a function from blocks to a block, once a run has shown that it is no more than that."""
        routes, label = self._routes or (), self.label
        if self._lone_kernel is None or any(view is not None for _, _, view in routes):
            return None
        kernel = partial(self._lone_kernel, **attrs)

        def run(*given: Any) -> Any:
            blocks = [*given]
            for index, route, _ in routes:
                blocks[index] = route.run(blocks[index], label)
            return kernel(*blocks)

        return run if routes else kernel

    def _compute(self, blocks: list[Any], attrs: dict[str, Any], donated: Sequence[int]) -> list[Any]:
        assert self.kernel is not None
        op, arguments, options = self.op, blocks, attrs
        if op.overwrites:
            arguments = list(blocks)
            for index in op.overwrites:
                if blocks[index] is not None and (
                    index not in donated or not blocks[index].flags.c_contiguous
                ):
                    arguments[index] = buffers.copy(blocks[index])
        elif donated and op.takes_out:
            for index in donated:
                if self.inputs[index] is self.output and self.ready[index] is self.output:
                    options = {**attrs, "out": blocks[index]}
                    break
        result = self.kernel(*arguments, **options)
        results = [result] if len(self.outputs) == 1 else list(result)
        if not self._checked:
            self._check(results)
        return results

    def _bind(self) -> list[tuple[int, Route, Shape | None]]:
        me, routes = rank(), []
        require_in_world(self.output.mesh)
        for spec in filter(None, self.outputs):
            require_device(spec.device, spec.dtype)
        if isinstance(self.op.kernel, np.ufunc):
            require_ufunc(self.output.device, self.op.kernel)
        for index, transfer in self.transfers:
            view, given = None, self.inputs[index]
            if given and transfer.source.shape != given.shape and me in given.mesh:
                view = transfer.held_shape(me)
            routes.append((index, Route(plan_transfer(transfer, me)), view))
        if me in self.output.mesh:
            self.kernel = self._bound_kernel(me)
        self._routes = routes
        return routes

    def _bound_kernel(self, me: int) -> Callable[..., Any]:
        op, kernel, output = self.op, self.op.kernel, self.output
        if output.device != "cpu":
            kernel = with_numpy_dtypes(kernel, self.outputs)
        if op.takes_site:
            boxes = [
                tuple(spec.box(me) if spec and me in spec.mesh else None for spec in specs)
                for specs in (self.ready, self.outputs)
            ]
            kernel = partial(kernel, site=Site(me, self.ready, self.outputs, boxes[0], boxes[1]))
        if op.takes_out and len(self.outputs) == 1 and output.device == "cpu":
            shape = output.local_shape(me)
            if np.prod(shape) * output.dtype.itemsize >= buffers.POOLED_BYTES:
                kernel = partial(_into_pooled, kernel, shape, output.dtype)
        if any(spec is not None and not spec.shape for spec in self.outputs):
            kernel = partial(_without_scalars, kernel)
        return kernel

    def _check(self, results: list[Any]) -> None:
        """A kernel that contradicts its declaration would corrupt later transfers."""
        for spec, result in zip(self.outputs, results, strict=True):
            if spec is None:
                continue
            declared = (spec.dtype, spec.local_shape(rank()))
            found = (getattr(result, "dtype", None), getattr(result, "shape", None))
            if found[0] is None or found != declared:
                raise UsageError(
                    f"the kernel of {self.op.name} returned dtype {found[0]} and shape {found[1]}, but its "
                    f"`dtype` and signature declare {declared[0]} and {declared[1]}"
                )
        self._checked = True
        if not self.op.overwrites and len(self.outputs) == 1:
            self._lone_kernel = self.kernel
            self.direct = None if self.transfers else self.kernel


def _into_pooled(
    kernel: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: np.dtype,
    *blocks: Any,
    out: Any = None,
    **attrs: Any,
) -> Any:
    return kernel(*blocks, out=buffers.empty(shape, dtype) if out is None else out, **attrs)


def _without_scalars(kernel: Callable[..., Any], *blocks: Any, **attrs: Any) -> Any:
    """NumPy returns scalars in place of 0-D arrays."""
    result = kernel(*blocks, **attrs)
    if type(result) is np.ndarray:
        return result
    if isinstance(result, (tuple, list)):
        return [None if part is None else array_module(part).asarray(part) for part in result]
    return np.asarray(result) if isinstance(result, np.generic) else result
