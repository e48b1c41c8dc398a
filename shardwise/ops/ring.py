"""Passing a split tensor's parts around its ranks, so that none holds more than two of them at once.

A ring is a sequence of ordinary ops. Each hop is called before the arithmetic that it can travel beside.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardwise.backend.devices import Array, array_module
from shardwise.comm.plan import Transfer
from shardwise.layout import DistAttr, Shape, TensorSpec, parts, resized
from shardwise.ops.elementwise.ufuncs import add_into
from shardwise.ops.shape.axes import moving
from shardwise.rules import Signature
from shardwise.runtime.call import Call, Site
from shardwise.runtime.cost import DENSE_VIEW, Free
from shardwise.runtime.dispatch import Function, declare
from shardwise.runtime.mode import mode
from shardwise.runtime.op import like_first
from shardwise.runtime.tape import Slot, TapeEntry
from shardwise.runtime.tensor import DistTensor


def _opaque(*shapes: Shape | None, specs: Sequence[TensorSpec], factors: Any = (), **_: Any) -> Signature:
    """`factors` are those of the first inputs, for counting a product's FLOPs."""
    inputs = (*factors, *(None if s is None else (None,) * len(s) for s in shapes[len(factors) :]))
    return Signature(inputs, tuple((None,) * spec.ndim for spec in specs), tuple(s.shape for s in specs))


class OnBlocks(Function):
    """An op that takes its operands as they lie. The option `specs` describes its results."""

    def __init__(self, name: str, kernel: Callable[..., Any], **options: Any) -> None:
        super().__init__(name, _opaque, kernel, **options)

    def make_call(self, operands: Sequence[Any], layout: DistAttr | None, attrs: dict[str, Any]) -> Call:
        first = next(operand for operand in operands if isinstance(operand, TensorSpec))
        number = DistAttr.replicated(first.mesh, 0)
        given = tuple(
            o if o is None or isinstance(o, TensorSpec) else TensorSpec((), number, type(o), first.device)
            for o in operands
        )
        return Call(self, attrs, given, given, (), attrs["specs"])


def pieces_spec(spec: TensorSpec, axis: int) -> TensorSpec:
    """The parts of `axis`, padded to the longest, along a new first axis."""
    attr, count = spec.attr, spec.attr.part_count(axis)
    mapping = (attr.dims_mapping[axis], *(() if at == axis else d for at, d in enumerate(attr.dims_mapping)))
    shape = (count, *resized(spec.shape, axis, -(-spec.shape[axis] // count)))
    return TensorSpec(shape, attr.with_mapping(mapping), spec.dtype, spec.device)


def held_part(site: Site, pieces: Any, length: int, step: int) -> range:
    """The indices that the rank's piece stands for after `step` hops. `pieces` is their spec."""
    count = pieces.shape[0]
    return parts(length, count)[(pieces.box(site.rank)[0].start + step) % count]


def leading(block: Array, axis: int, length: int) -> Array:
    return block[(slice(None),) * axis + (slice(length),)]


def padded(block: Array, axis: int, shape: Shape) -> Array:
    """As a piece of that shape."""
    if block.shape == shape[1:]:
        return block[None]
    piece = array_module(block).zeros(shape, block.dtype)
    leading(piece[0], axis, block.shape[axis])[...] = block
    return piece


def _as_piece(block: Array, *, axis: int, specs: Any, site: Site) -> Array:
    return padded(block, axis, site.shape)


def _as_part(piece: Array, *, axis: int, specs: Any, site: Site) -> Array:
    return leading(piece[0], axis, site.shape[axis])


_to_pieces = OnBlocks("ring_pieces", _as_piece, cost=DENSE_VIEW)
_from_pieces = OnBlocks("ring_parts", _as_part, cost=DENSE_VIEW)


def to_pieces(x: DistTensor, axis: int) -> DistTensor:
    return _to_pieces(x, axis=axis, specs=(pieces_spec(x._spec, axis),))


def from_pieces(pieces: DistTensor, axis: int, spec: TensorSpec) -> DistTensor:
    return _from_pieces(pieces, axis=axis, specs=(spec,))


def _hop_signature(pieces: Shape, **_: Any) -> Signature:
    axes = tuple(range(len(pieces)))
    return moving([axes], [axes], [pieces], relocates=False)


def _from_next(inputs: Any, *_: Any, **__: Any) -> dict[int, Transfer]:
    (spec,), count = inputs, inputs[0].shape[0]
    wanted = tuple(range(at % count, at % count + 1) for at in range(1, count + 1))
    return {0: Transfer(spec, spec.attr, (wanted, *[None] * (spec.ndim - 1)))}


@declare("ring_hop", _hop_signature, exchange=_from_next, dtype=like_first, cost=Free())
def hop(piece: Array, *, cause: str) -> Array:
    """Each rank gets the piece of the next. `cause` names the transfer in the log."""
    return piece


def turns(pieces: DistTensor, cause: str, first: int = 0) -> Iterator[tuple[int, DistTensor]]:
    """The number of hops so far, with the pieces. From `first` = 1, a rank's own comes last."""
    count, own = pieces.shape[0], pieces
    if first:
        pieces = hop(pieces, cause=cause)
    for step in range(first, first + count):
        following = hop(pieces, cause=cause) if step + 1 < count else own
        yield step, pieces
        pieces = following


def summed(terms: Iterator[DistTensor], cause: str) -> DistTensor:
    """Each piece's sum over the ranks, at its owner. A rank's terms are for the pieces 1, 2, ... hops on."""
    total = next(terms)
    for _ in range(total.shape[0] - 1):
        total = hop(total, cause=cause)
        total = add_into(total, next(terms))
    return total


def with_gradient(
    name: str, result: DistTensor, inputs: Sequence[DistTensor], gradient: Callable[[DistTensor], Any]
) -> DistTensor:
    """Record a whole ring as one op, so that `backward` keeps none of the pieces that came by."""
    slots = [tensor._slot for tensor in inputs]
    if mode.records_grad and any(slots):
        entry = TapeEntry(name, lambda gradients: gradient(gradients[0]), slots, (result._spec,))
        result._slot = Slot(result._spec, entry)
    return result
