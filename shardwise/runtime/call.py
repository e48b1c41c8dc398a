"""A Call is an op worked out for given input specs: what moves, which kernel runs, and what comes out."""

from __future__ import annotations

import contextvars
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import array_module, require_device, require_ufunc
from shardwise.backend.dtypes import is_inexact
from shardwise.comm import timeline
from shardwise.comm.execute import Route
from shardwise.comm.plan import Transfer, plan_transfer, transfer_cost
from shardwise.comm.routing import Router
from shardwise.comm.world import rank, require_in_world
from shardwise.errors import UsageError
from shardwise.kernels.cuda.promotion import with_numpy_dtypes
from shardwise.layout import Box, DistAttr, Shape, TensorSpec, box_shape

if TYPE_CHECKING:
    from shardwise.runtime.op import Op

# Below this size, a new block costs less than finding out whether an old one may be overwritten.
OVERWRITTEN_FROM_BYTES = 32 * 1024


def _errstate_variable() -> contextvars.ContextVar[Any]:
    with np.errstate(all="ignore"):
        inside = contextvars.copy_context()
    return next(variable for variable, value in inside.items() if variable.get(None) is not value)


FLOAT_ERRORS = _errstate_variable()
"""Where NumPy keeps `np.errstate`. Reading it shows a change far sooner than `np.geterr` would."""

_known_errors: tuple[Any, Any, bool] = (object(), None, False)


def float_errors() -> tuple[Any, bool]:
    """NumPy's present way with floating-point errors, and whether that can raise."""
    global _known_errors
    known = _known_errors
    if FLOAT_ERRORS.get(None) is not known[0]:
        errors = np.geterr()
        raises = not {"ignore", "warn"}.issuperset(errors.values())
        known = _known_errors = FLOAT_ERRORS.get(None), tuple(errors.items()), raises
    return known[1], known[2]


@dataclass(frozen=True, eq=False)
class Site:
    """Where a kernel's blocks lie in their tensors. Entries for absent tensors are None."""

    rank: int
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    input_boxes: tuple[Any, ...]
    output_boxes: tuple[Any, ...]
    router: Any = None
    """For an op with a `routing`: the Router of this rank's group."""
    _known: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def once(self, function: Callable[..., Any], *options: Any) -> Any:
        """`function(site, *options)`, for options of the op, which are the same in every call at a site."""
        if function not in self._known:
            self._known[function] = function(self, *options)
        return self._known[function]

    @property
    def box(self) -> Box:
        """Of the first output."""
        return self.output_boxes[0]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of the first output's block."""
        return box_shape(self.output_boxes[0])


class Call:
    """Making a Call is pure. It looks at this process's rank only when it is bound."""

    kinds: tuple[type, ...] = ()
    """The operands' types, which tell Python's numbers from NumPy's."""
    members: tuple[Any, ...] = ()
    """Of a fused loop, the ops that it stands for."""

    def __init__(
        self,
        op: Op,
        attrs: dict[str, Any],
        inputs: tuple[TensorSpec | None, ...],
        ready: tuple[TensorSpec | None, ...],
        transfers: tuple[tuple[int, Transfer], ...],
        outputs: tuple[TensorSpec | None, ...],
        reduce_first: tuple[int, DistAttr] | None = None,
    ) -> None:
        self.op, self.attrs = op, attrs
        self.label: str = attrs.get("cause", op.name.removeprefix("routed_")) if op.is_built_in else op.name
        """The op's name in the log."""
        self.inputs = inputs
        self.ready = ready
        """The inputs as the rule wants them."""
        self.transfers = transfers
        """By input, in the order they run."""
        self.outputs = outputs
        self.reduce_first = reduce_first
        """An input that must take this reduced layout in place, after which the op is called again."""
        self.in_parts: Call | None = None
        """For an elementwise op on fully sharded tensors, a call that leaves them and its result so."""
        self.cost = sum(transfer_cost(transfer) for _, transfer in transfers)
        self.output: Any = outputs[0]
        self.has_one_output = len(outputs) == 1
        self.differentiable = [at for at, spec in enumerate(outputs) if spec and is_inexact(spec.dtype)]
        """The outputs that can have a gradient."""
        self.routing = op.routing and op.routing(*ready, layout=getattr(self.output, "attr", None), **attrs)
        self.is_routed = bool(self.routing and self.routing.peers)
        """Whether the kernel exchanges rows with other ranks."""
        self.is_per_rank = not self.is_routed and all(s.mesh.is_own for s in (*inputs, *outputs) if s)
        """Whether only this rank knows of it."""
        raises = op.raises(self) if callable(op.raises) else op.raises
        self.may_raise: bool = raises or op.ragged or self.is_routed
        """Whether it cannot be put off: the kernel can refuse its data, or their sizes depend on them."""
        self.safe_ints = _safe_ints(inputs, outputs)
        """The Python integers that the kernel is sure to take; None if it gets none that it could refuse."""
        self.may_refuse = bool(self.may_raise or self.safe_ints)
        """Its data or its numbers. If so, a recorder must look at it before it puts it off."""
        self.moved_operands = () if op.name == "reshard" or op.exchange else transfers
        """The transfers that are reshards of their own in a program, so that passes see them."""
        self.donatable: tuple[int, ...] = op.overwrites
        """The inputs whose memory an output can take."""
        if op.takes_out and getattr(self.output, "nbytes", 0) >= OVERWRITTEN_FROM_BYTES:
            self.donatable = tuple(at for at, spec in enumerate(ready) if spec is self.output)
        self.kernel: Callable[..., Any] | None = None
        """Bound to this rank and the options; None until then, and on ranks that hold no output."""
        self.direct: Callable[..., Any] | None = None
        """`run` as a plain function of the blocks, once a run has shown that it is only the kernel."""
        self._routes: list[tuple[int, Route, Shape | None]] | None = None
        self._checked = False

    @cached_property
    def digest(self) -> bytes:
        """Equal on two ranks if they make the same call."""
        specs = [spec and (str(spec), spec.mesh.ranks) for spec in (*self.inputs, *self.outputs)]
        options = self.attrs if self.op.is_built_in else None
        return hashlib.blake2b(repr((self.op.name, specs, options)).encode(), digest_size=8).digest()

    @cached_property
    def group(self) -> tuple[int, ...]:
        """The ranks of the meshes that its transfers lie on."""
        meshes = {mesh for _, moved in self.transfers for mesh in (moved.source.mesh, moved.target.mesh)}
        return tuple(sorted({member for mesh in meshes for member in mesh.ranks}))

    @cached_property
    def ranks_with_own_data(self) -> frozenset[int]:
        """Those that run the kernel, unless all do so on the same data, and so would all raise alike."""
        mesh = self.output.mesh
        attrs = [spec.attr for spec in (*self.ready, *self.outputs) if spec]
        differ = mesh.size() > 1 and any(attr.sharded_dims or attr.partial for attr in attrs)
        return frozenset(mesh.ranks if differ else ())

    @cached_property
    def reduces_among(self) -> int:
        """The most ranks that reduce an input together."""
        reduced = [moved.source.attr for _, moved in self.transfers if not moved.target.partial]
        return max((attr.mesh.count(attr.partial) for attr in reduced), default=0)

    def run(self, blocks: list[Any], donated: Sequence[int] = ()) -> Any:
        """The output's block, or a list for several. Entries of `blocks` become their resharded forms.

        The memory of the inputs in `donated` may be written to.
        """
        for index, route, view in self.bind() if self._routes is None else self._routes:
            if view is not None:
                blocks[index] = blocks[index].reshape(-1)[: math.prod(view)].reshape(view)
            blocks[index] = route.run(blocks[index], self.label)
        if self.kernel is None:
            return None if self.has_one_output else [None] * len(self.outputs)
        if timeline.recordings:
            return timeline.timed(partial(self._compute, blocks, donated), self.label, None)
        return self._compute(blocks, donated)

    def _compute(self, blocks: list[Any], donated: Sequence[int]) -> Any:
        kernel: Any = self.kernel
        if self.op.overwrites:
            blocks = list(blocks)
            for index in self.op.overwrites:
                block = blocks[index]
                if block is not None and (index not in donated or not block.flags.c_contiguous):
                    blocks[index] = buffers.copy(block)
        else:
            for index in donated:
                if self.inputs[index] is self.output and self.ready[index] is self.output:
                    kernel = partial(kernel, out=blocks[index])
                    break
        result = kernel(*blocks)
        if not self._checked:
            self._check([result] if self.has_one_output else list(result))
        return result

    def bind(self) -> list[tuple[int, Route, Shape | None]]:
        """Plan this rank's share. Raises what the job or its devices have against the call."""
        if self._routes is not None:
            return self._routes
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
        if self.attrs:
            kernel = partial(kernel, **self.attrs)
        if op.takes_site:
            boxes = [
                tuple(spec.box(me) if spec and me in spec.mesh else None for spec in specs)
                for specs in (self.ready, self.outputs)
            ]
            site = Site(me, self.ready, self.outputs, boxes[0], boxes[1], self.routing and self._router(me))
            kernel = partial(kernel, site=site)
        if op.takes_out and len(self.outputs) == 1 and output.device == "cpu":
            shape = output.local_shape(me)
            if np.prod(shape) * output.dtype.itemsize >= buffers.POOLED_BYTES:
                kernel = partial(_into_pooled, kernel, buffers.allocator(shape, output.dtype, "cpu"))
        if any(spec is not None and not spec.shape for spec in self.outputs):
            kernel = partial(_without_scalars, kernel)
        return kernel

    def _router(self, me: int) -> Router:
        assert self.routing is not None
        given = [str(spec) for spec in self.ready if spec]
        options = [f"{name}={value}" for name, value in self.attrs.items()]
        request = f"{self.label}({', '.join(given + options)})"
        return Router(self.output.mesh, self.routing.dims, me, self.label, request)

    def _check(self, results: list[Any]) -> None:
        """A kernel that contradicts its declaration would corrupt later transfers."""
        for spec, result in zip(self.outputs, results, strict=True):
            if spec is None or self.op.ragged:
                continue
            declared = (spec.dtype, spec.local_shape(rank()))
            found = (getattr(result, "dtype", None), getattr(result, "shape", None))
            if found[0] is None or found != declared:
                raise UsageError(
                    f"the kernel of {self.op.name} returned dtype {found[0]} and shape {found[1]}, but its "
                    f"`dtype` and signature declare {declared[0]} and {declared[1]}"
                )
        self._checked = True
        if not self.op.overwrites and not self.transfers:
            self.direct = self.kernel


def _safe_ints(inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec | None]) -> range | None:
    if not any(spec and not spec.shape and spec.dtype == np.int_ for spec in inputs):
        return None
    if not any(spec and spec.dtype.kind in "biu" for spec in outputs):
        return None
    limits = [np.iinfo(spec.dtype) for spec in (*inputs, *outputs) if spec and spec.dtype.kind in "iu"]
    return range(max(limit.min for limit in limits), min(limit.max for limit in limits) + 1)


def _into_pooled(
    kernel: Callable[..., Any], new_block: Callable[[], Any], *blocks: Any, out: Any = None
) -> Any:
    return kernel(*blocks, out=new_block() if out is None else out)


def _without_scalars(kernel: Callable[..., Any], *blocks: Any, **out: Any) -> Any:
    """NumPy returns scalars in place of 0-D arrays."""
    result = kernel(*blocks, **out)
    if type(result) is np.ndarray:
        return result
    if isinstance(result, (tuple, list)):
        return [None if part is None else array_module(part).asarray(part) for part in result]
    return np.asarray(result) if isinstance(result, np.generic) else result
