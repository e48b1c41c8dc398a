"""Each op that a loop can compute, as an expression of one element of its result."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from shardwise.graph.codegen import arithmetic
from shardwise.graph.codegen.arithmetic import BOOL, apply, cast
from shardwise.graph.codegen.expressions import (
    FIRST,
    Cases,
    Constant,
    Coordinate,
    Expression,
    Read,
    Reduce,
    View,
    plain_index,
)
from shardwise.graph.program import Node, Number, Value
from shardwise.layout import Shape, TensorSpec, normalize_axes, resized
from shardwise.ops.shape.slicing import along, whole

VIEWS = frozenset({"slice", "transpose", "broadcast_to", "spread", "reshape", "reshard", "full"})
_HIGHEST_DIFFERENCE = 4
_MOST_PIECES = 16


class _Unfit(Exception):
    pass


def lowered(node: Node) -> Expression | None:
    """None for an op, dtype or layout that loops do not take."""
    call = node.call
    is_ufunc = isinstance(call.op.kernel, np.ufunc)
    lower = _ufunc if is_ufunc else _LOWERINGS.get(call.op.name)
    if lower is None or not call.op.is_built_in or not call.has_one_output or call.may_raise:
        return None
    specs = [spec for spec in call.inputs if spec]
    if any(_is_unreduced(spec) or spec.gathered for spec in specs):
        return None
    if not all(spec.size and spec.dtype.char in "?bBhHiIlLqQfd" for spec in (*specs, call.output)):
        return None
    try:
        expression = lower(node, **call.attrs)
    except _Unfit:
        return None
    return expression if type(expression) is Reduce or not _is_unreduced(call.output) else None


def _is_unreduced(spec: TensorSpec) -> bool:
    """Over a mesh dim of one rank, a partial value is the whole."""
    return spec.mesh.count(spec.attr.partial) > 1


def _relabelled(node: Node, **_: Any) -> Expression:
    """A reshard that changes only mesh dims of one rank."""
    _require(type(node.operands[0]) is Value)
    old, new = node.operands[0].spec.attr, node.output.spec.attr
    cuts = [[[d for d in dims if a.mesh.shape[d] > 1] for dims in a.dims_mapping] for a in (old, new)]
    _require(old.mesh == new.mesh and cuts[0] == cuts[1])
    return _converted(node)


def _require(condition: Any) -> None:
    if not condition:
        raise _Unfit


def _read(operand: Any, dtype: np.dtype | None = None) -> Expression:
    if type(operand) is Number:
        _require(dtype is None or dtype.kind in "bf" or operand.dtype.kind != "f")
        own = dtype if dtype is not None and dtype != BOOL else operand.dtype
        return cast(Read(own, operand), own if dtype is None else dtype)
    _require(dtype is None or arithmetic.can_cast(operand.spec.dtype, dtype))
    return cast(Read(operand.spec.dtype, operand), operand.spec.dtype if dtype is None else dtype)


def _view(source: Expression, index: Any) -> View:
    return View(source.dtype, source, tuple(index))


def _broadcast(node: Node, at: int, dtype: np.dtype | None = None) -> Expression:
    operand, ndim = node.operands[at], node.output.spec.ndim
    shape = () if type(operand) is Number else operand.spec.shape
    return _view(_read(operand, dtype), plain_index(shape, range(ndim - len(shape), ndim)))


def _ufunc(node: Node) -> Expression:
    ufunc: Any = node.call.op.kernel
    kinds = [o.promotes_as if type(o) is Number else o.spec.dtype for o in node.operands]
    *given, result = ufunc.resolve_dtypes((*kinds, None))
    compute: Any = arithmetic.ufunc(ufunc.__name__, given[0])
    _require(compute and len(set(given)) == 1 and given[0].char != "e" and result == node.output.spec.dtype)
    return compute(*(_broadcast(node, at, given[0]) for at in range(ufunc.nin)))


def _converted(node: Node, **_: Any) -> Expression:
    return _broadcast(node, 0, node.output.spec.dtype)


def _where(node: Node) -> Expression:
    dtype = node.output.spec.dtype
    return apply("select", _broadcast(node, 0, BOOL), _broadcast(node, 1, dtype), _broadcast(node, 2, dtype))


def _masked(node: Node) -> Expression:
    return apply("select", _broadcast(node, 1, BOOL), _converted(node), 0)


def _clip(node: Node) -> Expression:
    x = _converted(node)
    for at, bounded in ((1, arithmetic.maximum), (2, arithmetic.minimum)):
        if node.operands[at] is not None:
            x = bounded(_broadcast(node, at, x.dtype), x)
    return x


def _add_n(node: Node) -> Expression:
    dtype = node.output.spec.dtype
    add: Any = arithmetic.ufunc("add", dtype)
    return reduce(add, [_broadcast(node, at, dtype) for at in range(len(node.operands))])


def _relu(node: Node) -> Expression:
    x = _converted(node)
    return arithmetic.maximum(x, Constant(x.dtype, 0))


def _relu_gradient(node: Node) -> Expression:
    return apply(
        "select", apply("lt", 0, _broadcast(node, 0)), _broadcast(node, 1, node.output.spec.dtype), 0
    )


def _slice(node: Node, *, index: Any) -> Expression:
    coordinates, axis = [], 0
    for entry in index:
        if isinstance(entry, int):
            coordinates.append(Coordinate(None, 0, entry))
            continue
        if entry is not None:
            coordinates.append(_running(axis, entry, range(len(entry))))
        axis += 1
    return _view(_read(node.operands[0]), coordinates)


def _running(axis: int, take: range, to: range) -> Coordinate:
    """It runs through `take` while the axis runs through `to`."""
    if len(take) == 1:
        return Coordinate(None, 0, take.start)
    return Coordinate(axis, take.step, take.start - take.step * to.start)


def _transpose(node: Node, *, axes: Any) -> Expression:
    shape = node.operands[0].spec.shape
    order = tuple(reversed(range(len(shape)))) if axes is None else normalize_axes(axes, len(shape))
    return _view(_read(node.operands[0]), plain_index(shape, list(map(order.index, range(len(shape))))))


def _reshape(node: Node, **_: Any) -> Expression:
    """Only axes of length 1 may come and go."""
    old, new = node.operands[0].spec.shape, node.output.spec.shape
    _require([n for n in old if n != 1] == [n for n in new if n != 1])
    long = iter([axis for axis, length in enumerate(new) if length != 1])
    return _view(_read(node.operands[0]), [FIRST if n == 1 else Coordinate(next(long), 1, 0) for n in old])


def _spread(node: Node, *, shape: Shape, axis: tuple[int, ...]) -> Expression:
    own = node.operands[0].spec.shape
    kept = [a for a in range(len(shape)) if len(own) == len(shape) or a not in axis]
    return _view(_read(node.operands[0]), plain_index(own, kept))


def _placed(source: Expression, take: Any, to: Any) -> tuple[Any, Expression]:
    _require(all(indices.step == 1 for indices in to))
    return to, _view(source, [_running(axis, *pair) for axis, pair in enumerate(zip(take, to, strict=True))])


def _assemble(node: Node, *, shape: Shape, pieces: Any, adds: bool = False) -> Expression:
    (base, *sources), dtype = node.operands, node.output.spec.dtype
    written = sum(math.prod(map(len, piece.to)) for piece in pieces)
    # A small write goes into the base's own memory, with no pass over the rest.
    _require(len(pieces) <= _MOST_PIECES and (base is None or 2 * written >= math.prod(shape)))
    rest = base and _read(base, dtype)
    reads = {source: _read(source, dtype) for source in sources}
    cases = [_placed(reads[x], *piece) for x, piece in zip(sources, pieces, strict=True) if all(piece.to)]
    if adds:
        add: Any = arithmetic.ufunc("add", dtype)
        cases = [(box, add(rest, piece)) for box, piece in cases]
    return Cases(dtype, cases, rest)


def _concatenate(node: Node, *, axis: int) -> Expression:
    spec, start, cases = node.output.spec, 0, []
    _require(len(node.operands) <= _MOST_PIECES)
    for operand in node.operands:
        to = along(spec.shape, axis, range(start, start := start + operand.spec.shape[axis]))
        cases.append(_placed(_read(operand, spec.dtype), whole(operand.spec.shape), to))
    return Cases(spec.dtype, cases, None)


def _diff(node: Node, *, n: int, axis: int, zeros: tuple[int, int]) -> Expression:
    x, shape = _read(node.operands[0]), node.operands[0].spec.shape
    _require(n <= _HIGHEST_DIFFERENCE and x.dtype != BOOL)
    if any(zeros):
        to = along(shape, axis, range(zeros[0], zeros[0] + shape[axis]))
        x = Cases(x.dtype, [_placed(x, whole(shape), to)], None)
    # Each axis keeps its variable, since the result's lengths differ from those on the way.
    here = plain_index(resized(shape, axis, 2))
    ahead = (*here[:axis], Coordinate(axis, 1, 1), *here[axis + 1 :])
    for _ in range(n):
        x = apply("sub", _view(x, ahead), _view(x, here))
    return x


def reduced_operand(node: Node) -> Value:
    return max(node.inputs, key=lambda value: (value.spec.size, value.spec.ndim))


def _reduced(node: Node, kind: str, body: Expression, axis: Any, keepdims: bool) -> Expression:
    shape = reduced_operand(node).spec.shape
    if body.dtype == BOOL:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    axes = tuple(sorted(normalize_axes(axis, len(shape))))
    return Reduce(node.output.spec.dtype, kind, body, shape, axes, keepdims)


def _reduction(kind: str) -> Callable[..., Expression]:
    def lower(node: Node, *, axis: Any = None, keepdims: bool = False, **_: Any) -> Expression:
        return _reduced(node, kind, _read(node.operands[0], node.output.spec.dtype), axis, keepdims)

    return lower


def _position(node: Node, *, axis: int | None, keepdims: bool) -> Expression:
    """Along one whole axis."""
    x, best = node.operands
    _require(best is None and (axis is not None or x.spec.ndim == 1))
    dtype = np.dtype(np.uint8) if x.spec.dtype == BOOL else None
    return _reduced(node, node.name, _read(x, dtype), axis, keepdims)


def _squared_norm(node: Node, *, axis: Any, keepdims: bool) -> Expression:
    x = _read(node.operands[0], node.output.spec.dtype)
    return _reduced(node, "sum", apply("mul", x, x), axis, keepdims)


def _dot(node: Node, **_: Any) -> Expression:
    """A product that uses each element of an operand once, as `vdot` does. All others go to BLAS."""
    signature, dtype = node.signature(), node.output.spec.dtype
    _require(len(node.inputs) == len(node.operands) == 2)
    every: Any = signature.inputs[node.operands.index(reduced_operand(node))]
    kept = signature.outputs[0] or ()
    _require(None not in every and len(set(every)) == len(every) and dtype != BOOL)
    _require(kept == tuple(factor for factor in every if factor in kept))
    factors = []
    for operand, own in zip(node.operands, signature.inputs, strict=True):
        _require(set(own or ()) <= set(every))
        index = plain_index(operand.spec.shape, [every.index(factor) for factor in own or ()])
        factors.append(_view(_read(operand, dtype), index))
    summed = [axis for axis, factor in enumerate(every) if factor not in kept]
    return _reduced(node, "sum", apply("mul", *factors), summed, False)


def _round(node: Node, *, decimals: int) -> Expression:
    x = _converted(node)
    _require(decimals == 0 and x.dtype.kind == "f")
    return apply("rint", x)


_LOWERINGS: dict[str, Callable[..., Expression]] = {
    **dict.fromkeys(("astype", "broadcast_to", "full"), _converted),
    **{kind: _reduction(kind) for kind in ("sum", "prod", "max", "min")},
    **dict.fromkeys(("argmax", "argmin"), _position),
    **dict.fromkeys(("einsum", "matmul"), _dot),
    "any": _reduction("max"),
    "all": _reduction("min"),
    "root": lambda node: apply("sqrt", _converted(node)),
    "squared_norm": _squared_norm,
    "where": _where,
    "masked": _masked,
    "clip": _clip,
    "round": _round,
    "add_n": _add_n,
    "relu": _relu,
    "relu_grad": _relu_gradient,
    "reshard": _relabelled,
    "slice": _slice,
    "transpose": _transpose,
    "reshape": _reshape,
    "spread": _spread,
    "assemble": _assemble,
    "concatenate": _concatenate,
    "diff": _diff,
}
