"""np.linalg.qr. A tall matrix stays sharded by rows: only one small triangle from each rank is gathered.

Householder's R depends on the rows below the top square only through their own R. So each rank factors
its rows below that square, and the square stacked on all those triangles gives NumPy's R, signs included.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module
from shardwise.layout import DistAttr, Shape, parts
from shardwise.ops.composing import SMALL_BYTES
from shardwise.ops.linalg.factorizations import adjoint, linalg_dtypes, local_linalg, matrix_op, solve_op
from shardwise.ops.whole_axes import never_silently_gathered
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import declare
from shardwise.runtime.moves import moved
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor

_QRResult: Any = type(np.linalg.qr([[1.0]]))


def _gradient(g: Any, out: Any, *_: Any) -> Any:
    q, r = out
    # The formula is for conjugated gradients.
    g_q, g_r = (np.zeros_like(x) if given is None else given.conj() for given, x in zip(g, out, strict=True))
    k = q.shape[-1]
    if r.shape[-1] == k:
        return _tall_gradient(g_q, g_r, q, r).conj()
    beyond = q @ g_r[..., k:]
    square = _tall_gradient(g_q + q @ r[..., k:] @ adjoint(g_r[..., k:]), g_r[..., :k], q, r[..., :k])
    return np.concatenate([square, beyond], -1).conj()


def _tall_gradient(g_q: Any, g_r: Any, q: Any, r: Any) -> Any:
    inner = g_r @ adjoint(r) - adjoint(q) @ g_q
    upper = (np.triu(inner) + np.triu(inner, 1)) / 2
    return adjoint(solve_op(r, adjoint(g_q + q @ (upper + adjoint(upper)))))


_qr = matrix_op(
    "qr",
    lambda m, n: [(m, min(m, n)), (min(m, n), n)],
    square=False,
    gradient=lambda *arguments: (_gradient(*arguments),),
    saves=("out",),
)


def _below(rows: range, n: int) -> range:
    """Of a rank's rows, those under the top square."""
    return rows[max(0, n - rows.start) :]


def _blocks_signature(a: Shape, *, count: int) -> Signature:
    return Signature(((0, None),), ((0, None), (0, None, None)), (a, (count, a[1], a[1])))


@declare("qr_of_blocks", _blocks_signature, dtype=lambda a, **_: linalg_dtypes("qr")(a))
def _of_blocks(a: Array, *, count: int, site: Site) -> tuple[Array, Array]:
    """Q and R of this rank's rows below the top square, padded with zeros."""
    xp, n, dtype = array_module(a), a.shape[1], site.outputs[0].dtype
    skipped = len(a) - len(_below(site.box[0], n))
    q, r = local_linalg("qr", a[skipped:].astype(dtype, copy=False))
    if q.shape != a.shape:
        q = xp.pad(q, ((skipped, 0), (0, n - len(r))))
    return q, xp.pad(r, ((0, n - len(r)), (0, 0)))[None]


def _joined_signature(a: Shape, q: Shape, triangles: Shape, top: Shape) -> Signature:
    rows, whole = (0, None), (None, None)
    return Signature((rows, rows, (None,) * 3, whole), (rows, whole), (a, top))


@declare(
    "qr_joined", _joined_signature, dtype=lambda _, q, *__: q.dtype, saves=("out",),
    gradient=lambda *arguments: (_gradient(*arguments), None, None, None),
)  # fmt: skip
def _joined(a: Array, q: Array, triangles: Array, top: Array, *, site: Site) -> tuple[Array, Array]:
    """`a` is an input only so that it gets the gradient."""
    (m, n), own = site.inputs[0].shape, site.box[0]
    cuts = parts(m, len(triangles))
    # Padding is left out: for a matrix of low rank, Q could otherwise lean on rows that do not exist.
    stack = [top, *(r[: len(_below(rows, n))] for r, rows in zip(triangles, cuts, strict=True))]
    mixing, r = local_linalg("qr", array_module(a).concatenate(stack))
    place = cuts.index(own) + 1
    start, height = sum(map(len, stack[:place])), len(stack[place])
    result = np.matmul(q[:, :height], mixing[start : start + height], out=buffers.empty_like(q))
    in_top = mixing[:n][own.start : own.stop]
    result[: len(in_top)] = in_top
    return result, r


@implements(np.linalg.qr)
def qr(a: DistTensor, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "r"):
        return NotImplemented
    q, r = tall_skinny(a) if is_tall_and_sharded(a) else never_silently_gathered(_qr, "qr", a)
    return r if mode == "r" else _QRResult(q, r)


def is_tall_and_sharded(a: DistTensor) -> bool:
    count = a.mesh.count(a.dist_attr.sharded_dims)
    if a.ndim != 2 or count == 1 or not 0 < a.shape[1] < a.shape[0]:
        return False
    # Triangles that outweigh the matrix amount to gathering it.
    return count * a.shape[1] ** 2 * a.itemsize <= max(a.nbytes, SMALL_BYTES)


def tall_skinny(a: DistTensor) -> tuple[DistTensor, DistTensor]:
    by_rows = DistAttr(a.mesh, [a.dist_attr.sharded_dims, ()])
    a = moved(a, by_rows, "qr")
    q, triangles = _of_blocks(a.detach(), layout=by_rows, count=by_rows.part_count(0))
    return _joined(a, q, triangles, a.detach()[: a.shape[1]], layout=by_rows)
