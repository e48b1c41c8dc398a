"""An op is declared once: signature, kernel and gradient. This module works out its Calls."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardwise.backend.dtypes import as_dtype
from shardwise.comm.plan import Transfer, reshard_cost
from shardwise.errors import DTypeError, LayoutError, ShardwiseError
from shardwise.layout import DistAttr, TensorSpec
from shardwise.rules import Rule, Signature, register_rule
from shardwise.rules.rule import SignatureFunction, common_mesh
from shardwise.rules.signature import factors_of
from shardwise.rules.solver import layouts, pin, solve
from shardwise.runtime.call import Call
from shardwise.runtime.cost import ELEMENTWISE, Cost
from shardwise.runtime.routing import Routing

OPS: dict[str, Op] = {}

Fetch = Callable[..., dict[int, Transfer]]


def promoted(*inputs: Any, **_: Any) -> np.dtype:
    """NumPy's promotion of the inputs."""
    return np.result_type(*(value for value in inputs if value is not None))


def like_first(first: Any, *_: Any, **__: Any) -> np.dtype:
    return first.dtype


class Op:
    """The declaration. `dispatch.Function` makes it callable on tensors.

    kernel(*blocks, **attrs)
        computes on this rank's blocks and changes none, except those listed in `overwrites`. If it has a
        parameter `site`, that tells it where its blocks lie. With `takes_out`, it is elementwise and
        accepts `out=`.
    dtype(*inputs, **attrs)
        gives the output's dtype, or a tuple of them. It sees empty 1-D arrays in place of tensors.
    gradient(g, out, *inputs, **attrs)
        gives an entry for each input: None, a tensor, or a function that computes the tensor if it is
        needed. Broadcast axes are summed afterwards. With several outputs, `g` and `out` are tuples.
        Only what `saves` lists (input numbers and "out"; by default all) is a tensor; the rest are specs.
    exchange(inputs, outputs, **attrs)
        is for an op that no layout makes local. Given the specs that the rule chose, it returns for some
        inputs a Transfer that fetches the elements each rank needs. If its source has another shape than
        the input, it describes the leading elements of each block.
    routing(*inputs, layout, **attrs)
        is for an op whose kernel sends rows where its data says, through `site.router`. Given the inputs'
        specs, it returns a Routing, which takes the solver's place.
    ragged
        says that the outputs' specs only estimate their blocks, whose lengths depend on the data. Such a
        tensor never reaches the user.
    raises
        says that the kernel can refuse its data. Such an op is never put off, so that `try` works.
    cost
        is what the kernel costs, for planning.
    """

    is_built_in = True

    def __init__(
        self,
        name: str,
        signature: str | SignatureFunction | Rule,
        kernel: Callable[..., Any],
        *,
        gradient: Callable[..., Sequence[Any]] | None = None,
        saves: Sequence[int | str] | None = None,
        dtype: Callable[..., Any] = promoted,
        exchange: Fetch | None = None,
        routing: Callable[..., Routing] | None = None,
        ragged: bool = False,
        overwrites: tuple[int, ...] = (),
        takes_out: bool = False,
        raises: bool | Callable[[Call], bool] = False,
        cost: Cost = ELEMENTWISE,
        **signature_fields: Any,
    ) -> None:
        self.name = name
        self.rule = register_rule(name, signature, **signature_fields)
        self.kernel = kernel
        self.gradient = gradient
        self.saves = () if exchange and saves is None else saves
        self.dtype = dtype
        self.exchange = exchange
        self.routing, self.ragged = routing, ragged
        self.overwrites = overwrites
        self.takes_out = takes_out
        self.raises = raises
        self.cost = cost
        self.takes_site = inspect.isfunction(kernel) and "site" in inspect.signature(kernel).parameters
        OPS[name] = self

    def make_call(self, operands: Sequence[Any], layout: DistAttr | None, attrs: dict[str, Any]) -> Call:
        """The Call for operands that are TensorSpecs, scalars or None. `layout` fixes the first output's."""
        tensors = [operand for operand in operands if isinstance(operand, TensorSpec)]
        mesh = common_mesh(self.name, tensors) if tensors or layout is None else layout.mesh
        device = _common_device(self.name, tensors) or attrs.get("device", "cpu")
        given = tuple(_spec_of(operand, mesh, device) for operand in operands)
        signature = self.rule.signature([spec.shape if spec else None for spec in given], attrs)
        dtypes = self._dtypes(operands, attrs, signature)

        seen = [spec.with_attr(spec.gathered) if spec and spec.gathered else spec for spec in given]
        if self.routing:
            wanted, results = self.routing(*given, layout=layout, **attrs)[:2]
        else:
            choice = solve(signature, mesh, seen, dtypes, pin(signature, layout) if layout else None)
            wanted, results = layouts(signature, mesh, choice)
        ready = tuple(
            spec.with_attr(attr) if spec and attr else None for spec, attr in zip(given, wanted, strict=True)
        )
        outputs = tuple(
            None if shape is None or attr is None else TensorSpec(shape, attr, dtype, device)
            for shape, attr, dtype in zip(signature.shapes, results, dtypes, strict=True)
        )
        windows = self.exchange(ready, outputs, **attrs) if self.exchange else {}
        transfers, reduce_first = [], None
        for index, (spec, target) in enumerate(zip(given, ready, strict=True)):
            if spec is None or target is None or not isinstance(operands[index], TensorSpec):
                continue
            stored, window = spec.with_attr(spec.attr), windows.get(index)
            if window is not None and window.source is target and window.halo is None:
                # Fetch straight from where the elements are, not from where the rule would first put them.
                transfers.append((index, replace(window, source=stored)))
            else:
                if target is not stored:
                    transfers.append((index, Transfer(stored, target.attr)))
                if window is not None:
                    transfers.append((index, window))
            if reduce_first is None and (reduced := _reduced_layout(stored, target.attr)):
                reduce_first = (index, reduced)
        call = Call(self, attrs, given, ready, tuple(transfers), outputs, reduce_first)
        if call.cost and layout is None and not (windows or self.routing) and seen != list(given):
            call.in_parts = self._in_parts(call, operands, signature)
        return call

    def _in_parts(self, call: Call, operands: Sequence[Any], signature: Signature) -> Call | None:
        """If the op is elementwise, and all its operands of full size are fully sharded alike."""
        axes, shape = signature.outputs[0], call.output.shape
        full = [
            (spec, own)
            for spec, own in zip(call.inputs, signature.inputs, strict=True)
            if spec and spec.shape == shape
        ]
        if not full or axes is None or None in axes or factors_of(signature.inputs) != set(axes):
            return None
        attr, gathered = full[0][0].attr, full[0][0].gathered
        if gathered is None or any((s.attr, s.gathered, own) != (attr, gathered, axes) for s, own in full):
            return None
        plain = [
            o.with_attr(o.attr) if isinstance(o, TensorSpec) and o.shape == shape else o for o in operands
        ]
        local = self.make_call(plain, None, call.attrs)
        if local.cost or any(spec and (spec.shape, spec.attr) != (shape, attr) for spec in local.outputs):
            return None
        outputs = tuple(s and TensorSpec(shape, attr, s.dtype, s.device, gathered) for s in local.outputs)
        return Call(self, call.attrs, call.inputs, local.ready, local.transfers, outputs)

    def _dtypes(self, operands: Sequence[Any], attrs: dict[str, Any], signature: Signature) -> list[Any]:
        # A scalar's value is no part of the cache key, so only its type may count.
        samples = [
            np.empty(0, operand.dtype) if isinstance(operand, TensorSpec) else operand and type(operand)(1)
            for operand in operands
        ]
        try:
            found = self.dtype(*samples, **attrs)
        except TypeError as error:
            if isinstance(error, ShardwiseError):
                raise
            raise DTypeError(f"{self.name}: {error}") from None
        dtypes = found if isinstance(found, tuple) else (found,) * len(signature.outputs)
        return [None if dtype is None else as_dtype(dtype) for dtype in dtypes]

    def __repr__(self) -> str:
        return f"<op {self.name}>"


def _spec_of(operand: Any, mesh: Any, device: str) -> TensorSpec | None:
    if operand is None or isinstance(operand, TensorSpec):
        return operand
    return TensorSpec((), DistAttr.replicated(mesh, 0), np.dtype(type(operand)), device)


def _common_device(name: str, specs: Sequence[TensorSpec]) -> str | None:
    devices = sorted({spec.device for spec in specs})
    if len(devices) > 1:
        raise LayoutError(f"{name}: the operands are on devices {devices}; move one with x.to(device)")
    return devices[0] if devices else None


def _reduced_layout(spec: TensorSpec, target: DistAttr) -> DistAttr | None:
    """The layout that a tensor keeps once an op has reduced it, if the op does. It never gets coarser."""
    attr = spec.attr
    kept = [dim for dim, op in attr.partial.items() if target.partial.get(dim) == op]
    if len(kept) == len(attr.partial):
        return None
    in_place, as_wanted = attr.with_partial(kept, attr.reduction), target.with_partial(kept, attr.reduction)
    finer = all(
        new[: len(old)] == old for old, new in zip(attr.dims_mapping, target.dims_mapping, strict=True)
    )
    if finer or reshard_cost(spec, as_wanted) < reshard_cost(spec, in_place):
        return as_wanted
    return in_place
