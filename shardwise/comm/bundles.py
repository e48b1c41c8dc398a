"""Runs several gathers, or several reduce-scatters, as one transfer. It takes and gives a list of blocks."""

from __future__ import annotations

import math
from typing import Any

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.comm import mpi_transport
from shardwise.comm.execute import Move, Route, add_up
from shardwise.comm.plan import Step, pieces_by_rank
from shardwise.comm.transport import exchanger


class BundleRoute(Route):
    def __init__(self, step: Step) -> None:
        super().__init__([step])
        is_gather = step.kind == "all_gather"
        if packs(step):
            move = (_gather_packed if is_gather else _reduce_packed)(step, self.moves[0][1])
        else:
            move = (_gather if is_gather else _reduce)(step)
        self.moves = [(step, move)]


def packs(step: Step) -> bool:
    """MPI's and NCCL's collectives need the blocks in one buffer."""
    return len(step.group) > mpi_transport.DIRECT_GROUP_LIMIT or step.transfer.source.device != "cpu"


def _empty(step: Step, shape: Any) -> Array:
    return buffers.empty(shape, step.transfer.source.dtype, step.transfer.source.device)


def _gather(step: Step) -> Move:
    """One round of messages, straight from and to where the blocks lie."""
    exchange = exchanger(step)

    def move(blocks: list[Array]) -> list[Array]:
        results, swaps, copies = [_empty(step, member.shape) for member in step.members], [], []
        for member, block, result in zip(step.members, blocks, results, strict=True):
            outgoing = buffers.contiguous(block)
            if member.keep:
                copies.append((result[member.keep[1]], block))
            for message in member.messages:
                incoming = None if message.receive is None else result[message.receive]
                if incoming is not None and not incoming.flags.c_contiguous:
                    copies.append((incoming, incoming := _empty(step, incoming.shape)))
                swaps.append((message.peer, message.send and outgoing, incoming))
        exchange(swaps)
        for place, piece in copies:
            place[...] = piece
        return results

    return move


def _reduce(step: Step) -> Move:
    exchange = exchanger(step)

    def move(blocks: list[Array]) -> list[Array]:
        totals, swaps, sums = [_empty(step, member.shape) for member in step.members], [], []
        for member, block, total in zip(step.members, blocks, totals, strict=True):
            terms = [total, *(_empty(step, total.shape) for _ in member.messages[1:])]
            for message, term in zip(member.messages, terms, strict=True):
                swaps.append((message.peer, buffers.contiguous(block[message.send]), term))
            terms.insert(step.group.index(step.rank), block[pieces_by_rank(member)[step.rank]])
            sums.append((total, terms))
        exchange(swaps)
        for total, terms in sums:
            add_up(step, total, terms)
        return totals

    return move


def _pieces(step: Step) -> list[tuple[int, Any]]:
    """The member and region of each piece of the large blocks, in the order in which they are packed."""
    regions = [pieces_by_rank(member) for member in step.members]
    return [(at, own[rank]) for rank in step.group for at, own in enumerate(regions) if rank in own]


def _packed(step: Step, views: list[Array]) -> Array:
    packed = _empty(step, (sum(view.size for view in views),))
    for view, place in zip(views, _unpacked(packed, [view.shape for view in views]), strict=True):
        place[...] = view
    return packed


def _unpacked(packed: Array, shapes: list[Any]) -> list[Array]:
    end = 0
    return [packed[end : (end := end + math.prod(shape))].reshape(shape) for shape in shapes]


def _gather_packed(step: Step, gather: Move) -> Move:
    pieces = _pieces(step)

    def move(blocks: list[Array]) -> list[Array]:
        packed = gather(_packed(step, blocks))
        results = [_empty(step, member.shape) for member in step.members]
        places = [results[at][region] for at, region in pieces]
        for place, piece in zip(places, _unpacked(packed, [place.shape for place in places]), strict=True):
            place[...] = piece
        return results

    return move


def _reduce_packed(step: Step, reduce: Move) -> Move:
    pieces = _pieces(step)

    def move(blocks: list[Array]) -> list[Array]:
        totals = reduce(_packed(step, [blocks[at][region] for at, region in pieces]))
        # Views would keep each other's memory, and none could be overwritten.
        return [buffers.copy(total) for total in _unpacked(totals, [member.shape for member in step.members])]

    return move
