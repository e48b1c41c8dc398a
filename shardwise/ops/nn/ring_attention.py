"""Attention on a split sequence. The queries stay, and the keys and values pass around a ring.

Under a causal mask, late positions have more work than early ones. So each rank first trades the second half
of its positions with the rank at the mirrored place. Every rank then has the same work in every turn.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.backend.dtypes import working_dtype
from shardwise.comm.plan import Transfer
from shardwise.kernels.reference import attention as kernels
from shardwise.kernels.reference.activations import widened
from shardwise.layout import Shape, TensorSpec, parts
from shardwise.ops import ring
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.nn.attention_cost import Scoring
from shardwise.ops.shape.axes import moving
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import declare
from shardwise.runtime.mode import no_grad
from shardwise.runtime.moves import moved
from shardwise.runtime.op import like_first
from shardwise.runtime.tensor import DistTensor


def _runs(length: int, count: int, index: int, is_mirrored: bool) -> tuple[range, range]:
    """The positions that part `index` keeps, and those that it gets for its last ones."""
    own, other = parts(length, count)[index], parts(length, count)[count - 1 - index]
    traded = length // count // 2 * is_mirrored
    return own[: len(own) - traded], other[len(other) - traded :]


def _mirror_signature(x: Shape, *_: Any, **__: Any) -> Any:
    return moving([(0, 1, 2, 3)] * 2, [(0, 1, 2, 3)], [x], relocates=False)


def _fetch_traded(inputs: Any, *_: Any, **__: Any) -> dict[int, Transfer]:
    spec, count = inputs[1], inputs[1].attr.part_count(2)
    wanted = tuple(_runs(spec.shape[2], count, index, True)[1] for index in range(count))
    return {1: Transfer(spec, spec.attr, (None, None, wanted, None))}


@declare("attention_mirror", _mirror_signature, exchange=_fetch_traded, dtype=like_first)
def _mirror(x: Array, traded: Array, *, cause: str) -> Array:
    """It is its own inverse."""
    result = buffers.copy(x)
    result[:, :, x.shape[2] - traded.shape[2] :] = traded
    return result


def _tiles(
    site: Site, mask: Any, key: Any, threshold: Any, *, step: int, keys: int, causal: bool, is_mirrored: bool
) -> Iterator[tuple[Any, Any, Any, Any, int | None]]:
    """For each band of queries and each run of keys that it sees: their slices, masks and diagonal."""
    q, count, index = site.inputs[0], site.inputs[1].shape[0], site.input_boxes[1][0].start
    if not all(site.input_boxes[0][:2]):
        return
    mask = None if mask is None else mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
    key_runs = _runs(keys, count, (index + step) % count, is_mirrored)
    row = 0
    for run in _runs(q.shape[2], count, index, is_mirrored):
        for first in range(0, len(run), kernels.BAND_QUERIES):
            band = run[first : first + kernels.BAND_QUERIES]
            rows, row = slice(row, row + len(band)), row + len(band)
            for column, seen in zip((0, len(key_runs[0])), key_runs, strict=True):
                diagonal = keys - q.shape[2] + band.start - seen.start if causal else None
                seen = seen if diagonal is None else seen[: max(diagonal + len(band), 0)]
                if not seen:
                    continue
                its_mask = keep = None
                if mask is not None:
                    its_mask = mask[:, :, rows] if mask.shape[2] > 1 else mask
                    its_mask = its_mask[..., seen.start : seen.stop] if mask.shape[3] > 1 else its_mask
                if key is not None:
                    box = (*site.input_boxes[0][:2], band, seen)
                    keep = kernels.Survivors(key, threshold, (*q.shape[:3], keys), box)[:, :, :, :]
                yield np.s_[:, :, rows], np.s_[:, :, column : column + len(seen)], its_mask, keep, diagonal


def _apart(piece: Array, q: Array) -> tuple[Array, Array]:
    """The keys and the values."""
    return piece[0, ..., : q.shape[3]], piece[0, ..., q.shape[3] :]


def _forward_kernel(
    q: Array, pieces: Array, *blocks: Any, scale: float, specs: Any, site: Site, **options: Any
) -> tuple[Array, Array]:
    (*masks, out, sums), (k, v) = blocks, _apart(widened(pieces), q)
    if out is None:
        out, sums = (array_module(q).zeros(spec.local_shape(site.rank), spec.dtype) for spec in specs)
        sums[..., 0] = np.finfo(sums.dtype).min
    for rows, seen, mask, keep, diagonal in _tiles(site, *masks, **options):
        part = kernels.attend_part(q[rows], k[seen], v[seen], mask, keep, scale=scale, diagonal=diagonal)
        kernels.merge_parts(out[rows], sums[rows], *part)
    return out, sums


def _gradient_kernel(
    q: Array, pieces: Array, *blocks: Any, scale: float, specs: Any, site: Site, **options: Any
) -> tuple[Array, Array]:
    (*masks, g, sums, dq), (k, v), xp = blocks, _apart(widened(pieces), q), array_module(q)
    dq = xp.zeros(q.shape, sums.dtype) if dq is None else dq
    dk, dv = _apart(term := xp.zeros(pieces.shape, sums.dtype), q)
    for rows, seen, mask, keep, diagonal in _tiles(site, *masks, **options):
        operands = q[rows], k[seen], v[seen], mask, keep, g[rows], sums[rows]
        parts = kernels.attend_part_gradient(*operands, scale=scale, diagonal=diagonal)
        for total, part in zip((dq[rows], dk[seen], dv[seen]), parts, strict=True):
            total += part
    return dq, term


_attend = ring.OnBlocks(
    "attention_piece", _forward_kernel, overwrites=(5, 6), cost=Scoring(products=2, bands=2)
)
_attend_gradient = ring.OnBlocks(
    "attention_piece_grad", _gradient_kernel, overwrites=(7,), cost=Scoring(products=5, bands=3)
)


def _wide(x: DistTensor, last: int | None = None) -> TensorSpec:
    shape = (*x.shape[:-1], x.shape[-1] if last is None else last)
    return TensorSpec(shape, x.dist_attr, working_dtype(x.dtype), x.device)


def ring_attention(
    q: DistTensor, k: DistTensor, v: DistTensor, mask: Any, *draw: Any, causal: bool, scale: float
) -> DistTensor:
    """For operands that are split alike, and a mask that lies beside the queries. `draw` is dropout's."""
    (*_, length, size), count, dtype = q.shape, q.dist_attr.part_count(2), q.dtype
    # A mask with a row for each query would have to be traded as well.
    is_mirrored = (
        causal and (mask is None or mask.shape[-2:-1] in ((), (1,))) and min(length, k.shape[2]) >= 2 * count
    )
    options: dict[str, Any] = {
        "causal": causal,
        "scale": scale,
        "keys": k.shape[2],
        "is_mirrored": is_mirrored,
    }

    def mirrored(x: Any, cause: str) -> Any:
        return _mirror(x, x, cause=cause) if is_mirrored else x

    with no_grad():
        masks = None if mask is None else mask.detach(), *draw
        both = mirrored(np.concatenate([k, v], axis=3), "attention")
        queries, own, joined = mirrored(q.detach(), "attention"), ring.to_pieces(both, 2), both._spec
        out: Any = None
        sums: Any = None
        specs = _wide(q, v.shape[3]), _wide(q, 2)
        for step, pieces in ring.turns(own, "attention"):
            donate = (5, 6) if step else ()
            out, sums = _attend(
                queries, pieces, *masks, out, sums, donate=donate, step=step, specs=specs, **options
            )
            del pieces
        out = astype(out, dtype)
        result = mirrored(out, "attention").detach()

    def gradient(g: DistTensor) -> tuple[Any, ...]:
        g = mirrored(moved(g, out.dist_attr, "backward"), "backward")
        means = (astype(g, sums.dtype) * out).sum(axis=3, keepdims=True)
        operands = *masks, g, np.concatenate([sums, means], axis=3)
        dq: Any = None

        def terms() -> Iterator[DistTensor]:
            nonlocal dq
            specs = _wide(queries), _wide(own)
            for step, pieces in ring.turns(own, "backward", first=1):
                donate = () if dq is None else (7,)
                dq, term = _attend_gradient(
                    queries, pieces, *operands, dq, donate=donate, step=step, specs=specs, **options
                )
                del pieces
                yield term
                del term

        total = astype(ring.summed(terms(), "backward"), dtype)
        dboth = mirrored(ring.from_pieces(total, 2, joined), "backward")
        return mirrored(astype(dq, dtype), "backward"), dboth[..., :size], dboth[..., size:]

    return ring.with_gradient("attention", result, (q, k, v), gradient)
