"""The dispatcher's part in noticing errors that only some ranks had; see `comm/attempts.py`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from shardwise.comm.attempts import Origin, merged, sending
from shardwise.comm.background import finish_all
from shardwise.comm.world import world
from shardwise.errors import CommError
from shardwise.runtime.call import Call, float_errors
from shardwise.runtime.mode import mode
from shardwise.runtime.tensor import DistTensor


def run_with_origin(
    call: Call, operands: Sequence[Any], blocks: list[Any], donate: Sequence[int], origin: Origin | None
) -> tuple[Any, Origin | None]:
    """The interpreter's result and its origin, given that of the operands."""
    interpreter = mode.interpreter
    if origin is None or not (call.cost or call.is_routed) or not interpreter.has_values:
        result = interpreter.run(call, operands, blocks, donate)
    else:
        token = sending.set(origin)
        try:
            result = interpreter.run(call, operands, blocks, donate)
        finally:
            sending.reset(token)
        if call.reduces_among == world().size:
            # Any rank with a failure to tell of has had its turn.
            origin = None
    if call.ranks_with_own_data and interpreter.has_values and (call.may_raise or float_errors()[1]):
        # An attempt is logged with the count of swaps before it.
        finish_all()
        origin = merged(origin, world().watch.attempts.add(call.digest, call.ranks_with_own_data))
    return result, origin


def note_failure(call: Call, error: Exception) -> None:
    if call.ranks_with_own_data and call.kernel is not None and not isinstance(error, CommError):
        finish_all()
        world().watch.fail_attempt(call.digest, call.ranks_with_own_data, error)


@contextmanager
def sending_from(tensors: Iterable[DistTensor]) -> Iterator[None]:
    """For code that passes on these tensors' blocks without an op."""
    token = sending.set(reduce(merged, [tensor._origin for tensor in tensors], None))
    try:
        yield
    finally:
        sending.reset(token)
