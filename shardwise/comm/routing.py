"""The ragged all-to-all: an exchange of rows whose counts are data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, device_of
from shardwise.comm.background import finish_all
from shardwise.comm.log import active_logs, record
from shardwise.comm.plan import Message, Step, Transfer
from shardwise.comm.timeline import recordings, timed
from shardwise.comm.transport import transport_for
from shardwise.errors import IndexingError
from shardwise.layout import DistAttr, ProcessMesh, TensorSpec

COUNT_BYTES = 8


@dataclass(frozen=True)
class _Ragged(Transfer):
    """Its source has as many bytes as this rank moves. The text, and so the tag, leaves that number out."""

    request: str = ""

    def __str__(self) -> str:
        return self.request


def is_ragged(step: Step) -> bool:
    return type(step.transfer) is _Ragged


def spans_of(counts: Sequence[int]) -> list[slice]:
    """Where runs of these lengths lie, one after another."""
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(counts, initial=0))))


def lengths_of(spans: Sequence[slice]) -> list[int]:
    return [span.stop - span.start for span in spans]


class Router:
    """For the ranks that differ from this one only along `dims`, in the order in which those split an axis.

    `label` names the op in the log. Ranks take each other's rows only if they give the same `request`.
    """

    def __init__(
        self,
        mesh: ProcessMesh,
        dims: tuple[int, ...],
        rank: int,
        label: str,
        request: str,
        refusal: type[Exception] = IndexingError,
    ) -> None:
        self.rank, self._label, self._request, self._refusal = rank, label, request, refusal
        self._members = mesh.group(rank, dims)
        self.group = sorted(self._members, key=lambda peer: mesh.index(peer, dims))
        self.size, self.index = len(self.group), self.group.index(rank)
        self._names = tuple(mesh.dim_names[dim] for dim in sorted(dims))
        self._layout = DistAttr.replicated(mesh, 1)
        self._messages = tuple(Message(peer, None, None) for peer in self.group if peer != rank)

    def send(
        self, arrays: Sequence[Array], spans: Sequence[slice], counts: Sequence[int] | None = None
    ) -> tuple[list[Array], list[int]]:
        """Send the rows `spans[i]` of each array to the i-th rank. An array may be None.

        Returns the rows that arrive, in the order of their senders, and how many each sent. A caller that
        knows those `counts` saves their exchange.
        """
        if self.size == 1:
            return [None if rows is None else rows[spans[0]] for rows in arrays], lengths_of(spans)
        known = counts is not None
        arrived = list(counts) if counts is not None else self._counts(lengths_of(spans))
        row_bytes = sum(math.prod(a.shape[1:]) * a.itemsize for a in arrays if a is not None)
        nbytes = (sum(arrived) - arrived[self.index]) * row_bytes + COUNT_BYTES * (self.size - 1) * (
            not known
        )

        def move() -> list[Array]:
            return [None if rows is None else self._swap(rows, spans, arrived) for rows in arrays]

        if not (active_logs or recordings):
            return move(), arrived
        step = self.step(nbytes)
        finish_all()
        record(step, self._label, None)
        return timed(move, self._label, None, step) if recordings else move(), arrived

    def gather(
        self, arrays: Sequence[Array], counts: Sequence[int] | None = None
    ) -> tuple[list[Array], list[int]]:
        """`send`, with all rows to every rank."""
        return self.send(arrays, [slice(0, len(arrays[0]))] * self.size, counts)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """If the data is refused inside, the other ranks raise the same in their next exchange of counts."""
        try:
            yield
        except self._refusal as error:
            self._counts([0] * self.size, str(error))
            raise

    def _counts(self, sent: Sequence[int], complaint: str = "") -> list[int]:
        """A rank that complains sends the negative length of its text, and then the text."""
        text = np.frombuffer(complaint.encode(), np.uint8)
        ones = [1] * self.size
        mine = np.array([-len(text)] * self.size if complaint else sent, np.int64)
        counts = self._swap(mine, spans_of(ones), ones).tolist()
        if min(counts) < 0:
            lengths = [max(-count, 0) for count in counts]
            texts = self._swap(text, [slice(0, len(text))] * self.size, lengths)
            if not complaint:
                raise self._refusal(texts[: next(filter(None, lengths))].tobytes().decode())
        return counts

    def _swap(self, rows: Array, spans: Sequence[slice], counts: Sequence[int]) -> Array:
        rows = buffers.contiguous(rows)
        result = buffers.empty_like(rows, (sum(counts), *rows.shape[1:]))
        swaps = []
        for peer, span, place in zip(self.group, spans, spans_of(counts), strict=True):
            if peer == self.rank:
                result[place] = rows[span]
            else:
                swaps.append((peer, _as_bytes(rows[span]), _as_bytes(result[place])))
        what = f"rows of {rows.dtype.name}{list(rows.shape[1:])}"
        step = self.step(result.nbytes, rows.nbytes, what, device_of(rows))
        transport_for(step).exchange(step, swaps)
        return result

    def step(self, received: int, sent: int = 0, what: str = "rows", device: str = "cpu") -> Step:
        """An exchange of so many bytes, as the transports, the log and the planners know one."""
        source = TensorSpec((max(sent, received),), self._layout, np.uint8, device)
        return Step(
            transfer=_Ragged(source, self._layout, request=f"{what} for {self._request}"),
            kind="all_to_all",
            mesh_dims=self._names,
            group=self._members,
            rank=self.rank,
            messages=self._messages,
            keep=None,
            shape=(received,),
            reduction=None,
            bytes_received=received,
        )


def _as_bytes(rows: Array) -> Array | None:
    return rows.reshape(-1).view(np.uint8) if rows.size else None
