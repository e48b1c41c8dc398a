"""Runs one rank's steps of a transfer on its block."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.backend.dtypes import HALF_FLOATS, REDUCERS, identity
from shardwise.comm.background import Flight, finish_all
from shardwise.comm.log import active_logs, record
from shardwise.comm.overlap import overlaps, sends_return_early
from shardwise.comm.plan import Step
from shardwise.comm.tiling import Region
from shardwise.comm.timeline import recordings, timed
from shardwise.comm.transport import Exchange, Transport, exchanger, transport_for
from shardwise.layout import parts

Move = Callable[[Any], Any]
"""A step as a function from the rank's old block to its new one, which may be a view of the old."""


class Route:
    """A rank's steps, with all that their specs decide worked out once."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.moves = [(step, _REDUCTIONS.get(step.kind, _exchange)(step)) for step in steps]
        if steps and steps[-1].shape is None and steps[-1].transfer.source.device == "cpu":
            self.run = self._send  # type: ignore[method-assign]

    def run(self, block: Array | None, op: str | None, source: str | None = None) -> Array | None:
        """`op` and `source` label it in the log, which counts elements: shapes and dtypes pass no `op`."""
        for step, move in self.moves:
            if (active_logs or recordings) and op:
                block = _observed(step, partial(move, block), op, source)
            else:
                block = move(block)
        return block

    def _send(self, block: Array | None, op: str | None, source: str | None = None) -> None:
        """`run` on a rank that is left with nothing, and so need not wait."""
        send = partial(Route.run, self, block, op, source)
        if sends_return_early.get() and overlaps(self.moves[-1][0].transfer):
            Flight(send)
        else:
            send()


def run_steps(steps: Sequence[Step], block: Array | None, op: str | None) -> Array | None:
    """For a transfer that is not repeated."""
    return Route(steps).run(block, op)


def in_c_order(block: Array) -> Array:
    """Strides decide which loop NumPy and BLAS take, and so a result's last bits. Replicas need the same."""
    return block if has_c_strides(block) and getattr(block.flags, "aligned", True) else buffers.copy(block)


def has_c_strides(block: Array) -> bool:
    """Those of a new array, also on axes of length 1."""
    stride = block.itemsize
    for length, found in zip(block.shape[::-1], block.strides[::-1], strict=True):
        if found != stride:
            return False
        stride *= length
    return True


def _observed(step: Step, move: Callable[[], Any], op: str, source: str | None) -> Any:
    is_local = step.kind == "local"
    if not is_local:
        finish_all()
    if active_logs and not is_local:
        record(step, op, source)
    return timed(move, op, source, None if is_local else step) if recordings else move()


def _at(block: Array, region: Region) -> Array:
    # An empty index would turn a 0-D array into a scalar.
    return block[region] if region else block


def _empty(step: Step, shape: tuple[int, ...]) -> Array:
    return buffers.empty(shape, step.transfer.source.dtype, step.transfer.source.device)


def _new_blocks(step: Step) -> Callable[[], Array]:
    assert step.shape is not None
    return buffers.allocator(step.shape, step.transfer.source.dtype, step.transfer.source.device)


def _keeping(step: Step) -> Move:
    """The new block, with all in place that no peer sends."""
    if step.shape is None:
        return lambda _: None
    if step.keep and tuple(cut.stop - cut.start for cut in step.keep[1]) == step.shape:
        kept = step.keep[0]
        if step.kind != "local" and step.transfer.target.has_replicas:
            # Other replicas receive this block into new memory.
            return lambda block: in_c_order(_at(block, kept))
        return partial(_at, region=kept)
    new_block, keep, reduction = _new_blocks(step), step.keep, step.reduction

    def move(block: Array) -> Array:
        result = new_block()
        if reduction is not None:
            result[...] = identity(reduction, result.dtype)
        if keep:
            result[keep[1]] = _at(block, keep[0])
        return result

    return move


def _exchange(step: Step) -> Move:
    keeping = _keeping(step)
    if step.kind == "local":
        return keeping
    exchange, is_gather = exchanger(step), step.kind == "all_gather"
    messages = [(message.peer, message.send, message.receive) for message in step.messages]

    def move(block: Array) -> Array | None:
        result = keeping(block)
        if is_gather and (transport := transport_for(step)).offers(step):
            _gather_natively(transport, step, block, result)
            return result
        swaps, staged = [], []
        outgoing = last_sent = None
        for peer, sent, received in messages:
            if sent != last_sent:
                last_sent, outgoing = sent, None if sent is None else buffers.contiguous(_at(block, sent))
            incoming = None if received is None else _at(result, received)
            if incoming is not None and not incoming.flags.c_contiguous:
                staged.append((incoming, incoming := _empty(step, incoming.shape)))
            swaps.append((peer, outgoing, incoming))
        exchange(swaps)
        for place, arrived in staged:
            place[...] = arrived
        return result

    return move


def _reduce_scatter(step: Step) -> Move:
    assert step.keep is not None
    exchange, new_block, kept = exchanger(step), _new_blocks(step), step.keep[0]

    def move(block: Array) -> Array:
        own, total = _at(block, kept), new_block()
        terms: dict[int, Array] = {message.peer: _at(block, message.send or ()) for message in step.messages}
        if (transport := transport_for(step)).offers(step):
            in_order = [own if rank == step.rank else terms[rank] for rank in step.group]
            packed = _packed(step, block, in_order, fill=True)
            transport.reduce_scatter(step, packed, total, [term.size for term in in_order])
        else:
            _reduce_into(exchange, step, total, own, list(terms.items()))
        return total

    return move


def _all_reduce(step: Step) -> Move:
    assert step.keep is not None
    if step.swaps_terms and len(step.group) == 2 and step.transfer.source.device == "cpu":
        return _all_reduce_in_pair(step, step.keep[0])
    exchange, new_block, kept = exchanger(step), _new_blocks(step), step.keep[0]

    def move(block: Array) -> Array:
        term, total = buffers.contiguous(_at(block, kept)), new_block()
        if (transport := transport_for(step)).offers(step):
            transport.all_reduce(step, term, total)
        elif step.swaps_terms:
            _reduce_into(exchange, step, total, term, [(message.peer, term) for message in step.messages])
        else:
            _all_reduce_in_pieces(exchange, step, term.reshape(-1), total.reshape(-1))
        return total

    return move


def _all_reduce_in_pair(step: Step, kept: Region) -> Move:
    exchange, new_block, peer = exchanger(step), _new_blocks(step), step.messages[0].peer
    reduce, is_first = REDUCERS[step.reduction or "sum"], step.rank == step.group[0]
    # NumPy is slow to write a single element over an operand.
    is_single = math.prod(step.shape or ()) == 1

    def move(block: Array) -> Array:
        term, theirs = buffers.contiguous(block[kept]) if kept else block, new_block()
        exchange(((peer, term, theirs),))
        total = new_block() if is_single else theirs
        return reduce(term, theirs, out=total) if is_first else reduce(theirs, term, out=total)

    return move


def _all_reduce_in_pieces(exchange: Exchange, step: Step, term: Array, total: Array) -> None:
    cuts = [slice(piece.start, piece.stop) for piece in parts(term.size, len(step.group))]
    owned = dict(zip(step.group, cuts, strict=True))
    mine = owned.pop(step.rank)
    _reduce_into(exchange, step, total[mine], term[mine], [(peer, term[cut]) for peer, cut in owned.items()])
    exchange([(peer, total[mine], total[cut]) for peer, cut in owned.items()])


_REDUCTIONS = {"all_reduce": _all_reduce, "reduce_scatter": _reduce_scatter}


def _reduce_into(
    exchange: Exchange, step: Step, total: Array, own: Array, outgoing: list[tuple[int, Array]]
) -> None:
    """Send each peer its term, and reduce theirs with `own` in group order, so that replicas agree."""
    swaps = []
    terms: list[Array] = []
    for peer, term in outgoing:
        terms.append(_empty(step, total.shape) if terms else total)
        swaps.append((peer, buffers.contiguous(term), terms[-1]))
    exchange(swaps)
    terms.insert(step.group.index(step.rank), own)
    add_up(step, total, terms)


def add_up(step: Step, total: Array, terms: list[Array]) -> None:
    """`total` may be one of the first two terms."""
    reduce = REDUCERS[step.reduction or "sum"]
    if len(terms) > 2 and total.dtype in HALF_FLOATS:
        wide = buffers.copy(terms[0], np.float32)
        for term in terms[1:]:
            reduce(wide, term, out=wide)
        total[...] = wide
        return
    reduce(terms[0], terms[1], out=total)
    for term in terms[2:]:
        reduce(total, term, out=total)


def _gather_natively(transport: Transport, step: Step, block: Array, result: Array) -> None:
    regions = {message.peer: message.receive for message in step.messages}
    regions[step.rank] = step.keep[1] if step.keep else None
    nothing = _empty(step, (0,))
    places = [nothing if (region := regions.get(rank)) is None else result[region] for rank in step.group]
    packed = _packed(step, result, places, fill=False)
    own = buffers.contiguous(_at(block, step.keep[0])) if step.keep else nothing
    transport.all_gather(step, own, packed, [place.size for place in places])
    if not _tile_in_order(result, places):
        for place, piece in zip(places, _unpacked(packed, places), strict=True):
            place[...] = piece


def _packed(step: Step, block: Array, views: list[Array], fill: bool) -> Array:
    """A flat buffer with room for views of `block`, one after another: the block itself where possible."""
    if _tile_in_order(block, views):
        return block.reshape(-1)
    packed = _empty(step, (sum(view.size for view in views),))
    if fill:
        for view, piece in zip(views, _unpacked(packed, views), strict=True):
            piece[...] = view
    return packed


def _unpacked(packed: Array, views: list[Array]) -> list[Array]:
    ends = np.cumsum([view.size for view in views]).tolist()
    return [packed[end - view.size : end].reshape(view.shape) for view, end in zip(views, ends, strict=True)]


def _tile_in_order(block: Array, views: list[Array]) -> bool:
    filled = [view for view in views if view.size]
    if not block.flags.c_contiguous or sum(math.prod(view.shape) for view in filled) != block.size:
        return False
    addresses = [_address(view) for view in filled]
    return addresses == sorted(addresses) and all(view.flags.c_contiguous for view in filled)


def _address(array: Array) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
