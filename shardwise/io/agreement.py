"""File work can fail on one rank alone. Here every rank learns of it, and raises the same error."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shardwise import errors
from shardwise.comm.execute import run_steps
from shardwise.comm.plan import Message, Step, Transfer, plan_transfer
from shardwise.comm.world import init_mesh, rank, world_size
from shardwise.io import errors as file_errors
from shardwise.layout import DistAttr, ProcessMesh, TensorSpec
from shardwise.runtime.mode import require_values

PathLike = str | os.PathLike[str]


def first_said(value: Any) -> Any:
    """On every rank, the JSON value of the lowest rank that passes anything but None."""
    text = b"" if value is None else json.dumps(value).encode()
    lengths = gathered(np.array([len(text)], np.int64))[:, 0]
    if not lengths.any():
        return None
    speaker = int(np.flatnonzero(lengths)[0])
    block = np.frombuffer(bytearray(text), np.uint8)
    return json.loads(_everywhere(block, lengths[speaker], DistAttr(ProcessMesh([speaker]), [-1])).tobytes())


def gathered(row: np.ndarray) -> np.ndarray:
    """On every rank, the rows of all ranks."""
    return _everywhere(row, world_size() * len(row), DistAttr(init_mesh(), [0])).reshape(world_size(), -1)


def exchanged(outboxes: Mapping[int, bytearray], op: str) -> memoryview:
    """Send other ranks the bytes meant for each. Returns what they sent here, joined in rank order."""
    if not first_said(bool(outboxes) or None):
        return memoryview(b"")
    mesh, size = init_mesh(), world_size()
    sent = np.array([len(outboxes.get(peer, b"")) for peer in range(size)], np.int64)
    by_rows, by_columns = DistAttr(mesh, [0, -1]), DistAttr(mesh, [-1, 0])
    counts = Transfer(TensorSpec((size, size), by_rows, np.int64), by_columns)
    received: Any = run_steps(plan_transfer(counts, rank()), sent[None], None)
    sends, receives = _in_a_row(sent), _in_a_row(received[:, 0])
    messages = tuple(Message(peer, sends.get(peer), receives.get(peer)) for peer in sorted(sends | receives))
    # No layout describes ragged messages, so the transfer only names the step and gives its dtype.
    transfer, total = Transfer(TensorSpec((size, size), by_rows, np.uint8), by_columns), int(received.sum())
    step = Step(
        transfer, "all_to_all", mesh.dim_names, mesh.ranks, rank(), messages, None, (total,), None, total
    )
    packed = np.frombuffer(bytearray().join(outboxes[peer] for peer in sends), np.uint8)
    inbox: Any = run_steps([step], packed, op)
    return inbox.data


def _in_a_row(lengths: np.ndarray) -> dict[int, tuple[slice]]:
    ends = np.cumsum(lengths).tolist()
    return {peer: (slice(ends[peer] - n, ends[peer]),) for peer, n in enumerate(lengths.tolist()) if n}


def _everywhere(block: np.ndarray, length: int, layout: DistAttr) -> Any:
    transfer = Transfer(TensorSpec((length,), layout, block.dtype), DistAttr.replicated(init_mesh(), 1))
    return run_steps(plan_transfer(transfer, rank()), block if rank() in layout.mesh else None, None)


class Job:
    """One collective call on a path. A rank that has failed skips its file work, but not its transfers."""

    def __init__(self, action: str, path: PathLike) -> None:
        require_values(f"sw.{action}")
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise errors.DTypeError(f"sw.{action} takes a path first, not {path!r:.80}")
        self.path = Path(path).expanduser()
        self._title = f"cannot {action.partition('_')[0]} {self.path}"
        self._failure: Exception | None = None

    def attempt(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """The result of `work`; None if it, or earlier work, failed on this rank."""
        if self._failure is None:
            try:
                return work(*arguments)
            except Exception as error:
                self._failure = error
        return None

    def forget_failure(self) -> None:
        self._failure = None

    def agree(self) -> None:
        """Raise on every rank if any has failed."""
        failure, self._failure = self._failure, None
        report = first_said(None if failure is None else _report(failure))
        if report is not None:
            name, cause, errno, witness = report
            where = f" (seen by rank {witness})" if witness else ""
            error = (getattr(file_errors, name, None) or getattr(errors, name))(
                f"{self._title}: {cause}{where}"
            )
            if errno is not None:
                error.errno = errno
            raise error from failure

    def on_all(self, work: Callable[..., Any], *arguments: Any) -> Any:
        result = self.attempt(work, *arguments)
        self.agree()
        return result

    def on_first(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Run `work` on rank 0, and give its JSON result to all."""
        return first_said(self.on_all(work if rank() == 0 else lambda *_: None, *arguments))


def _report(error: Exception) -> tuple[str, str, int | None, int]:
    if isinstance(error, errors.ShardwiseError):
        return type(error).__name__, str(error), None, rank()
    if isinstance(error, OSError):
        name = "MissingFileError" if isinstance(error, FileNotFoundError) else "FileError"
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror or str(error)
        return name, cause, error.errno, rank()
    return "UsageError", f"{type(error).__name__}: {error}", None, rank()
