"""Host arrays over MPI.

Small groups talk point to point on one communicator. A message's tag is a digest of the whole request, and
two peers always swap a message each way, even an empty one. So ranks that disagree never take each other's
data, and the check costs nothing while they agree. `watch` finds out why they stall.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from itertools import zip_longest
from threading import get_ident
from typing import Any

import numpy as np

from shardwise.backend.devices import Array
from shardwise.comm.attempts import sending
from shardwise.comm.background import caller, finish_all, in_flight
from shardwise.comm.log import user_source
from shardwise.comm.plan import Step
from shardwise.comm.settings import settings
from shardwise.comm.waiting import Swaps, raise_verdict, status_in, tell_of_failures, wait
from shardwise.comm.workers import refuse
from shardwise.comm.world import World, world
from shardwise.errors import CommError

# Above this many ranks, MPI's tree and ring algorithms beat a message to every peer.
DIRECT_GROUP_LIMIT = 8
# MPI libraries run out of communicators at about 2,000. Further groups talk point to point.
COMMUNICATOR_LIMIT = 256
# Open MPI counts in 32 bits.
MESSAGE_LIMIT_BYTES = 2**30

_MPI_SUMS_CORRECTLY = frozenset(map(np.dtype, ("f4", "f8", "c8", "c16", "i4", "i8", "u4", "u8")))


class MpiTransport:
    def __init__(self, world: World) -> None:
        self.world = world
        self.tags = world.mpi.COMM_WORLD.Get_attr(world.mpi.TAG_UB) + 1
        self.communicators: dict[tuple[int, ...], Any] = {}

    def exchange(self, step: Step, swaps: Swaps) -> None:
        self.exchanger(step)(swaps)

    def exchanger(self, step: Step) -> Callable[[Swaps], None]:
        """`exchange`, for a step that runs many times."""
        world, watch, source = self.world, self.world.watch, step.transfer.source
        send, receive, byte = world.comm.Isend, world.comm.Irecv, world.mpi.BYTE
        usual_tag = step.digest % self.tags
        is_cut = source.nbytes > MESSAGE_LIMIT_BYTES or source.dtype.isbuiltin != 1
        is_bundle = bool(step.members)
        turn = watch.turns.turn

        def exchange(swaps: Swaps) -> None:
            if watch.is_forked:
                refuse(world.rank)
            if in_flight:
                finish_all()
            if not turn.acquire(False):
                watch.turns.take()
            try:
                tag = self._with_line(usual_tag) if settings.strict else usual_tag
                messages = _in_pieces(swaps) if is_cut else swaps
                if get_ident() == watch.usual_thread or caller().ident == watch.usual_thread:
                    requests: list[Any] = []
                    for peer, outgoing, incoming in messages:
                        # The message travels while the receive is posted.
                        requests += send((outgoing, byte), peer, tag), receive((incoming, byte), peer, tag)
                    for swap in {swap[0]: swap for swap in swaps}.values() if is_bundle else swaps:
                        watch.swaps[swap[0]] += 1
                    wait(world, requests, messages, step, tag)
                else:
                    self._exchange_with_checks(step, messages, tag)
                if watch.turns.collision is not None:
                    self._require_order(step)
            finally:
                turn.release()

        return exchange

    def _exchange_with_checks(self, step: Step, messages: Swaps, tag: int) -> None:
        """In a job that has used other threads, or has gone on after an error."""
        world, watch = self.world, self.world.watch
        watch.usual_thread = None
        self._require_order(step)
        peers = {message[0] for message in messages}
        for peer in peers:
            watch.swaps[peer] += 1
        watch.gone_back = watch.turns.gone_back(peers)
        if watch.attempts.untold.keys() & peers or watch.attempts.spoiled(sending.get()):
            tell_of_failures(world, peers, step, tag)
        comm, byte, requests = world.comm, world.mpi.BYTE, []
        for peer, outgoing, incoming in messages:
            own_tag = (tag + (peer in watch.gone_back)) % self.tags
            requests.append(comm.Isend((outgoing, byte), peer, own_tag))
            requests.append(comm.Irecv((incoming, byte), peer, own_tag))
        wait(world, requests, messages, step, tag)
        watch.caught = ""

    def _require_order(self, step: Step) -> None:
        watch = self.world.watch
        if watch.turns.collision is not None:
            watch.check_turns(status_in(step))
            raise_verdict(watch)
        if watch.broken is not None:
            raise CommError(f"no transfer is possible after one was broken off by {watch.broken}")

    def _with_line(self, tag: int) -> int:
        return (tag + zlib.crc32(user_source().encode(errors="replace"))) % self.tags

    def offers(self, step: Step) -> bool:
        if len(step.group) <= DIRECT_GROUP_LIMIT:
            return False
        source = step.transfer.source
        if step.kind != "all_gather" and (step.reduction != "sum" or source.dtype not in _MPI_SUMS_CORRECTLY):
            return False
        if _largest_buffer_bytes(step) > MESSAGE_LIMIT_BYTES:
            return False
        # A collective has no tag, so the group first confirms that it asks for the same thing.
        has_room = step.group in self.communicators or len(self.communicators) < COMMUNICATOR_LIMIT
        # A rank that holds all of a gather already would hand MPI one buffer twice, which it refuses.
        if not self.all_agree(step, has_room and (step.kind != "all_gather" or step.bytes_received > 0)):
            return False
        if step.group not in self.communicators:
            members = self.world.comm.group.Incl(step.group)
            self.communicators[step.group] = self.world.comm.Create_group(members)
            members.Free()
        return True

    def all_agree(self, step: Step, vote: bool = True) -> bool:
        """Whether all of the group vote yes. It returns only once all have reached the same step."""
        group, at = step.group, step.group.index(step.rank)
        mine, theirs = np.array([vote]), np.array([True])
        distance = 1
        while distance < len(group):
            ahead, behind = group[(at + distance) % len(group)], group[at - distance]
            both_ways = [(ahead, mine, theirs)]
            self.exchange(
                step, both_ways if ahead == behind else [(ahead, mine, None), (behind, None, theirs)]
            )
            mine &= theirs
            distance *= 2
        return bool(mine[0])

    def all_reduce(self, step: Step, term: Array, total: Array) -> None:
        self._finish(step, self.communicators[step.group].Iallreduce(term, total))

    def reduce_scatter(self, step: Step, terms: Array, total: Array, counts: Sequence[int]) -> None:
        self._finish(step, self.communicators[step.group].Ireduce_scatter(terms, total, counts))

    def all_gather(self, step: Step, block: Array, blocks: Array, counts: Sequence[int]) -> None:
        sizes = [count * block.itemsize for count in counts]
        gather = self.communicators[step.group].Iallgatherv
        self._finish(step, gather(_as_bytes(block), (_as_bytes(blocks), sizes)))

    def _finish(self, step: Step, request: Any) -> None:
        with self.world.watch.turns.turn:
            wait(self.world, [request], [], step)


def _largest_buffer_bytes(step: Step) -> int:
    """A bound for all ranks of a collective. It comes from the specs, so the whole group finds the same."""
    transfer = step.transfer
    source = transfer.source
    if transfer.held is not None or transfer.wanted is not None:
        return source.nbytes
    attr = transfer.target if step.kind == "all_gather" else source.attr
    lengths = (-(-length // attr.part_count(axis)) for axis, length in enumerate(source.shape))
    return math.prod(lengths) * source.dtype.itemsize


def _in_pieces(swaps: Swaps) -> Swaps:
    """As bytes, and in several pieces where a message is too long. Both peers cut theirs alike."""

    def pieces(array: Array | None) -> list[Array]:
        flat = bytearray() if array is None else _as_bytes(array)
        return [flat[at : at + MESSAGE_LIMIT_BYTES] for at in range(0, len(flat) or 1, MESSAGE_LIMIT_BYTES)]

    return [
        (peer, sent, filled)
        for peer, outgoing, incoming in swaps
        for sent, filled in zip_longest(pieces(outgoing), pieces(incoming))
    ]


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


@cache
def mpi_transport() -> MpiTransport:
    return MpiTransport(world())
