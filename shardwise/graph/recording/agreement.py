"""Ranks may cut a recording at different ops, or keep different results. They find that out before they send.

Passes merge, reorder and drop transfers, which is right only if all ranks that take part run one program.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from shardwise.comm.execute import Route
from shardwise.comm.plan import Transfer, plan_transfer
from shardwise.comm.world import rank
from shardwise.layout import DistAttr, ProcessMesh, TensorSpec


def agreed_results(
    group: tuple[int, ...], digest: int, live: tuple[int, ...], size: int
) -> tuple[int, ...] | None:
    """The places that any rank of the group still uses; None unless all have recorded the same ops."""
    mine = (digest >> 1, hash(live) >> 1)
    totals = _summing(group, 2, np.int64).run(np.array(mine), None).tolist()  # type: ignore[union-attr]
    # Digests that differ all but never add up to a multiple of one of them.
    if (totals[0] - len(group) * mine[0]) % 2**64:
        return None
    if not (totals[1] - len(group) * mine[1]) % 2**64:
        return live
    uses = np.zeros(size, np.int32)
    uses[list(live)] = 1
    return tuple(np.flatnonzero(_summing(group, size, np.int32).run(uses, None)).tolist())  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _summing(group: tuple[int, ...], length: int, dtype: type) -> Route:
    terms = DistAttr(ProcessMesh(group, ["compiled step"]), [-1], [0])
    return Route(plan_transfer(Transfer(TensorSpec((length,), terms, dtype), terms.reduced()), rank()))
