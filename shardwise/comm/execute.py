"""Runs one rank's steps of a transfer on its block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from shardwise.comm import buffers, log, timeline
from shardwise.comm.devices import Array
from shardwise.comm.dtypes import HALF_FLOATS, REDUCERS, identity
from shardwise.comm.plan import Step
from shardwise.comm.tiling import Region
from shardwise.comm.transport import Transport, transport_for
from shardwise.layout import parts


def run_steps(
    steps: Sequence[Step], block: Array | None, op: str | None, source: str | None = None
) -> Array | None:
    """The rank's new block, which may be a view of the old one.

    `op` and `source` label it in the log, which counts tensors' elements: shapes and dtypes pass no `op`.
    """
    for step in steps:
        if log.active_logs and op and step.kind != "local":
            log.record(step, op, source)
        run = _REDUCTIONS.get(step.kind, _exchange)
        if timeline.recordings and op:
            block = timeline.timed(
                partial(run, step, block), op, source, None if step.kind == "local" else step
            )
        else:
            block = run(step, block)
    return block


def _at(block: Array, region: Region) -> Array:
    # An empty index would turn a 0-D array into a scalar.
    return block[region] if region else block


def _empty(step: Step, shape: tuple[int, ...] | None) -> Array:
    assert shape is not None
    spec = step.transfer.source
    if spec.nbytes < buffers.POOLED_BYTES and spec.device == "cpu":
        return np.empty(shape, spec.dtype)
    return buffers.empty(shape, spec.dtype, spec.device)


def _exchange(step: Step, block: Array) -> Array | None:
    kept = _at(block, step.keep[0]) if step.keep else None
    if step.shape is None or (kept is not None and kept.shape == step.shape):
        result = kept
    else:
        result = _empty(step, step.shape)
        if step.reduction is not None:
            result[...] = identity(step.reduction, result.dtype)
        if step.keep:
            result[step.keep[1]] = kept
    if step.kind == "local":
        return result
    transport = transport_for(step)
    if step.kind == "all_gather" and transport.offers(step):
        _gather_natively(transport, step, kept, result)
        return result
    swaps, staged = [], []
    outgoing = last_sent = None
    for message in step.messages:
        if message.send != last_sent:
            last_sent = message.send
            outgoing = None if last_sent is None else buffers.contiguous(_at(block, last_sent))
        incoming = None if message.receive is None else _at(result, message.receive)
        if incoming is not None and not incoming.flags.c_contiguous:
            staged.append((incoming, incoming := _empty(step, incoming.shape)))
        swaps.append((message.peer, outgoing, incoming))
    transport.exchange(step, swaps)
    for place, arrived in staged:
        place[...] = arrived
    return result


def _reduce_scatter(step: Step, block: Array) -> Array:
    assert step.keep is not None
    own, total = _at(block, step.keep[0]), _empty(step, step.shape)
    terms: dict[int, Array] = {message.peer: _at(block, message.send or ()) for message in step.messages}
    transport = transport_for(step)
    if transport.offers(step):
        in_order = [own if rank == step.rank else terms[rank] for rank in step.group]
        packed = _packed(step, block, in_order, fill=True)
        transport.reduce_scatter(step, packed, total, [term.size for term in in_order])
    else:
        _reduce_into(transport, step, total, own, list(terms.items()))
    return total


def _all_reduce(step: Step, block: Array) -> Array:
    assert step.keep is not None
    term, total = buffers.contiguous(_at(block, step.keep[0])), _empty(step, step.shape)
    transport = transport_for(step)
    if transport.offers(step):
        transport.all_reduce(step, term, total)
    elif step.swaps_terms and len(step.group) == 2:
        # NumPy is slow to write a single element over an operand.
        theirs = total if total.size > 1 else _empty(step, step.shape)
        transport.exchange(step, [(step.messages[0].peer, term, theirs)])
        first, second = (term, theirs) if step.rank == step.group[0] else (theirs, term)
        REDUCERS[step.reduction or "sum"](first, second, out=total)
    elif step.swaps_terms:
        _reduce_into(transport, step, total, term, [(message.peer, term) for message in step.messages])
    else:
        term, flat = term.reshape(-1), total.reshape(-1)
        cuts = [slice(piece.start, piece.stop) for piece in parts(term.size, len(step.group))]
        owned = dict(zip(step.group, cuts, strict=True))
        mine = owned.pop(step.rank)
        _reduce_into(transport, step, flat[mine], term[mine], [(p, term[cut]) for p, cut in owned.items()])
        transport.exchange(step, [(peer, flat[mine], flat[cut]) for peer, cut in owned.items()])
    return total


_REDUCTIONS = {"all_reduce": _all_reduce, "reduce_scatter": _reduce_scatter}


def _reduce_into(
    transport: Transport, step: Step, total: Array, own: Array, outgoing: list[tuple[int, Array]]
) -> None:
    """Send each peer its term, and reduce theirs with `own` in group order, so that replicas agree."""
    swaps = []
    terms: list[Array] = []
    for peer, term in outgoing:
        terms.append(_empty(step, total.shape) if terms else total)
        swaps.append((peer, buffers.contiguous(term), terms[-1]))
    transport.exchange(step, swaps)
    terms.insert(step.group.index(step.rank), own)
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


def _gather_natively(transport: Transport, step: Step, kept: Array | None, result: Array) -> None:
    regions = {message.peer: message.receive for message in step.messages}
    regions[step.rank] = step.keep[1] if step.keep else None
    nothing = _empty(step, (0,))
    places = [nothing if (region := regions.get(rank)) is None else result[region] for rank in step.group]
    packed = _packed(step, result, places, fill=False)
    own = nothing if kept is None else buffers.contiguous(kept)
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
