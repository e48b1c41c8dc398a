"""`from_local(f(h.local))` cuts `h` off from `backward`. Plain arrays have no history, so this infers it."""

from __future__ import annotations

from types import CodeType
from typing import NamedTuple

from shardwise.comm.log import user_frame, user_source
from shardwise.errors import LostGradientWarning
from shardwise.layout import Shape
from shardwise.runtime.cautions import Line, warn_once
from shardwise.runtime.mode import mode
from shardwise.runtime.tape import Slot


class _Read(NamedTuple):
    code: CodeType
    line: int
    source: str
    shape: Shape


def note_local_read(slot: Slot, shape: Shape) -> None:
    if mode.records_grad and (slot.entry is None or slot.entry.gradient is not None):
        frame = user_frame()
        read = _Read(frame.f_code, frame.f_lineno, user_source(), shape)
        mode.local_reads[slot.entry is None] = read


def check_local_reads(shape: Shape, is_new_leaf: bool) -> None:
    """For a floating-point block that becomes a tensor. Reads for a log or a metric are not to count."""
    frame = user_frame()
    for is_leaf, read in mode.local_reads.items():
        is_here = read.code is frame.f_code
        if is_here and read.line > frame.f_lineno + 1:
            # Below the call and its arguments, so in an earlier round of a loop.
            continue
        is_related = is_here and (read.shape == shape or abs(read.line - frame.f_lineno) <= 1)
        if not is_leaf or (is_related and not is_new_leaf):
            mode.local_reads.clear()
            warn_once(
                f"from_local follows the .local of a tensor that needs a gradient ({read.source}), but "
                "backward cannot pass through plain arrays; use the tensor itself or sw.define_op, or "
                "x.detach().local if no gradient is meant to pass",
                LostGradientWarning,
                Line.of(frame),
            )
            return
