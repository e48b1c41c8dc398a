"""Large transfers within one host, through an outbox that each rank shares with the others.

A rank copies a chunk into its outbox, and its peer copies or reduces it straight from there. The chunk stays
in cache, strided blocks need no packing, and there is no system call. Empty messages, which carry the usual
agreement check, say when a chunk is ready.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shardwise.comm.plan import Step, transfer_cost

OUTBOX_BYTES = 4 * 1024**2
# Smaller messages cost less than the extra signal. In larger groups the chunks would get too small.
SMALLEST_BYTES = 64 * 1024
LARGEST_GROUP = 8

Chunk = tuple[Any, ...]


class Outboxes:
    def __init__(self, mpi: Any, comm: Any, node: Any) -> None:
        self.window = mpi.Win.Allocate_shared(OUTBOX_BYTES, 1, comm=node)
        self.window.Lock_all(mpi.MODE_NOCHECK)
        ranks = node.group.Translate_ranks(None, comm.group)
        self.memory = {rank: self.window.Shared_query(local)[0] for local, rank in enumerate(ranks)}

    def serve(self, step: Step) -> bool:
        """All of the step's group answer alike."""
        source = step.transfer.source
        return (
            source.device == "cpu"
            and len(step.group) <= LARGEST_GROUP
            and transfer_cost(step.transfer) >= SMALLEST_BYTES * max(source.mesh.size(), len(step.group))
            and all(rank in self.memory for rank in step.group)
        )

    def deliver(
        self,
        step: Step,
        swaps: Sequence[tuple[int, np.ndarray | None, np.ndarray | None]],
        signal: Callable[[Step, list[Any]], None],
    ) -> Iterator[list[tuple[np.ndarray, Chunk, np.ndarray]]]:
        """For each (peer, outgoing, destination), send one array and offer the chunks of the other.

        Each round yields (destination, chunk, values) for its peers, in order. The values are only valid
        until the next round.
        """
        dtype, group = step.transfer.source.dtype, step.group
        # Each peer has two slots in turn: once it has signalled a round, it has read the round before.
        slot_bytes = OUTBOX_BYTES // (2 * (len(group) - 1)) // 4096 * 4096

        def slot(sender: int, receiver: int, turn: int, shape: tuple[int, ...]) -> np.ndarray:
            number = (group.index(receiver) - group.index(sender)) % len(group) - 1
            return np.ndarray(shape, dtype, self.memory[sender], (2 * number + turn % 2) * slot_bytes)

        def chunks(array: np.ndarray | None) -> tuple[Chunk, ...]:
            return () if array is None else _chunks(array.shape, slot_bytes // dtype.itemsize)

        routes: list[Any] = [(peer, out, chunks(out), into, chunks(into)) for peer, out, into in swaps]
        turn = 0
        while routes:
            for peer, outgoing, sent, _, _ in routes:
                if turn < len(sent):
                    values = outgoing[sent[turn]]
                    slot(step.rank, peer, turn, values.shape)[...] = values
            self.window.Sync()
            signal(step, [(route[0], None, None) for route in routes])
            self.window.Sync()
            yield [
                (into, due[turn], slot(peer, step.rank, turn, into[due[turn]].shape))
                for peer, _, _, into, due in routes
                if turn < len(due)
            ]
            # The signal after a peer's last chunk frees the outbox for the next step.
            routes = [route for route in routes if turn < max(len(route[2]), len(route[4]))]
            turn += 1


@lru_cache(maxsize=64)
def _chunks(shape: tuple[int, ...], limit: int) -> tuple[Chunk, ...]:
    """Indices that cut an array into even chunks of at most `limit` elements."""
    size = math.prod(shape)
    if size <= limit:
        return ((...,),) if size else ()
    row = size // shape[0]
    if row > limit:
        return tuple((index, *rest) for index in range(shape[0]) for rest in _chunks(shape[1:], limit))
    rows = math.ceil(shape[0] / math.ceil(shape[0] / (limit // row)))
    return tuple((slice(start, start + rows),) for start in range(0, shape[0], rows))


outboxes: Outboxes | None = None


def open_outboxes(mpi: Any, comm: Any, node: Any) -> None:
    """Collective over `node`, the ranks of `comm` that share this host."""
    global outboxes
    outboxes = Outboxes(mpi, comm, node) if node.size > 1 else None
