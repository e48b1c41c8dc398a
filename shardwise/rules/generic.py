"""Rules that fit any op, because they assume almost nothing of it."""

from collections.abc import Sequence
from typing import Any

from shardwise.layout import Shape
from shardwise.rules.rule import register_rule
from shardwise.rules.signature import Axes, Signature


def _replicated(*shapes: Shape | None, output_shapes: Sequence[Shape | None] = (), **_: Any) -> Signature:
    def whole(shape: Shape | None) -> Axes | None:
        return None if shape is None else (None,) * len(shape)

    return Signature(tuple(map(whole, shapes)), tuple(map(whole, output_shapes)), tuple(output_shapes))


def _data_parallel(*shapes: Shape | None, output_shapes: Sequence[Shape | None] = (), **_: Any) -> Signature:
    """Axis 0 is one batch axis. A tensor without one, or with one that broadcasts, is whole."""
    lengths = {shape[0] for shape in (*shapes, *output_shapes) if shape}
    batch = lengths - {1} or lengths
    # With several lengths there is no one batch axis, and an output without it cannot be put together.
    splits = len(batch) == 1 and all(shape is None or set(shape[:1]) == batch for shape in output_shapes)

    def batched(shape: Shape | None) -> Axes | None:
        if shape is None:
            return None
        return tuple(
            "b" if splits and axis == 0 and shape[0] in batch else None for axis in range(len(shape))
        )

    inputs, outputs = tuple(map(batched, shapes)), tuple(map(batched, output_shapes))
    return Signature(inputs, outputs, tuple(output_shapes), relocates=False)


register_rule("replicated", _replicated)
register_rule("default_data_parallel", _data_parallel)
