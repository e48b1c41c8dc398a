"""Singular values, eigenvalues, and what follows from them. A tall or wide matrix goes through its QR."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise.backend.devices import Array, device_of, to_device
from shardwise.errors import UsageError
from shardwise.layout import DistAttr
from shardwise.ops.composing import NoRule, composes, needs_gradient, read, tensors
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.linalg import factorizations
from shardwise.ops.linalg.factorizations import (
    LinAlgError,
    adjoint,
    local_linalg,
    matrix_op,
)
from shardwise.ops.linalg.qr import is_tall_and_sharded, tall_skinny
from shardwise.ops.released import as_released
from shardwise.ops.whole_axes import never_silently_gathered
from shardwise.runtime.moves import moved
from shardwise.runtime.registry import implements

# NumPy keeps its named tuples in a private module.
_SVDResult: Any = type(np.linalg.svd([[1.0]]))
_EigResult: Any = type(np.linalg.eig([[1.0]]))


def _is_skinny(a: Any) -> bool:
    """Tall or wide, and sharded."""
    return a.ndim == 2 and is_tall_and_sharded(a if len(a) > a.shape[1] else a.T)


def _skinny_svd(a: Any) -> Any:
    if len(a) > a.shape[1]:
        q, r = tall_skinny(a)
        u, s, vh = np.linalg.svd(r)
        return _SVDResult(q @ u, s, vh)
    q, r = tall_skinny(adjoint(a))
    u, s, vh = np.linalg.svd(adjoint(r))
    return _SVDResult(u, s, vh @ adjoint(q))


@composes(np.linalg.svdvals)
def svdvals(x: Any, /) -> Any:
    if _is_skinny(x):
        x = x if len(x) > x.shape[1] else x.T
        q, r = tall_skinny(x.detach())
        # Equal to R, but with a gradient at any rank.
        x = moved(adjoint(q) @ x, r.dist_attr, "svd") if needs_gradient(x) else r
    return never_silently_gathered(factorizations.svd_op, "svd", x, full_matrices=False, compute_uv=False)


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if not compute_uv:
        return as_released("svd", a, lambda: svdvals(a)) if _is_skinny(a) else svdvals(a)
    # From this ratio on LAPACK starts with a QR too, so the vectors have NumPy's signs.
    if not full_matrices and _is_skinny(a) and max(a.shape) >= 2 * min(a.shape):
        return as_released("svd", a, lambda: _skinny_svd(a))
    options = {"full_matrices": full_matrices, "compute_uv": True}
    return _SVDResult(*never_silently_gathered(factorizations.svd_op, "svd", a, **options))


def _pinv_gradient(g: Any, p: Any, a: Any, rcond: float) -> tuple[Any]:
    # The formula is for conjugated gradients.
    p_h, g_h = adjoint(p), g.mT
    left, right = g_h @ p @ p_h, p_h @ p @ g_h
    return ((left - a @ (p @ left) + right - right @ p @ a - p_h @ adjoint(g_h) @ p_h).conj(),)


_pinv = matrix_op("pinv", lambda m, n, rcond: [(n, m)], square=False, gradient=_pinv_gradient)


@composes(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, *, rtol: Any = 1e-15) -> Any:
    if np.ndim(rcond) or np.ndim(rtol) or not a.size or (rcond is not None and rtol != 1e-15):
        raise NoRule
    if rcond is None:
        rcond = max(a.shape[-2:]) * np.finfo(a.dtype).eps if rtol is None else rtol
    if not _is_skinny(a):
        return never_silently_gathered(_pinv, "pinv", a, rcond=float(rcond))
    if len(a) < a.shape[1]:
        return pinv(a.T, rcond).T
    q, r = tall_skinny(a)
    return _pinv(r, rcond=float(rcond)) @ adjoint(q)


@composes(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    a, b = tensors(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise LinAlgError(f"lstsq takes a matrix and as many right-hand rows, not {a.shape} and {b.shape}")
    if not (a.size and b.size):
        raise NoRule
    solution, misfit = (
        part.dtype for part in np.linalg.lstsq(np.ones((1, 1), a.dtype), np.ones(1, b.dtype))[:2]
    )
    # As in NumPy, the work is in double precision.
    a, b = (astype(x, np.promote_types(solution, float)) for x in (a, b))
    (m, n), eps = a.shape, np.finfo(float).eps
    rcond = eps * max(m, n) if rcond is None else float(rcond) if 0 < rcond < 1 else eps / 2
    q, r = np.linalg.qr(a) if m > n else (None, a)
    s, target = svdvals(r), b
    if q is not None:
        target = adjoint(q) @ b
        target = moved(target, DistAttr(a.mesh, [(), *target.dist_attr.dims_mapping[1:]]), "lstsq")
    rank = (s > rcond * s[0]).sum(dtype=np.intc)
    is_unique = read(rank, "lstsq") == n
    x: Any = np.linalg.solve(r, target) if is_unique else pinv(r, rcond) @ target
    errors = (b - a @ x).reshape(m, -1) if is_unique and m > n else np.zeros_like(s, shape=(1, 0))
    return astype(x, solution), astype((abs(errors) ** 2).sum(0), misfit), rank, astype(s, misfit)


@composes(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, *, rtol: Any = None) -> Any:
    if A.ndim < 2 or not A.size or (tol is not None and rtol is not None):
        raise NoRule
    s = svdvals(A.detach())
    if tol is None:
        rtol = max(A.shape[-2:]) * np.finfo(s.dtype).eps if rtol is None else tensors(s, rtol)[1]
        tol = s[..., 0] * rtol
    return np.count_nonzero(s > tensors(s, tol)[1][..., None], axis=-1)


@composes(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    if p not in (None, 2, -2) or not x.size:
        raise NoRule
    s = svdvals(x)
    with np.errstate(all="ignore"):
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    return np.where(s[..., 0] == 0, ratio.dtype.type(np.inf), ratio)


def _eig_shapes(m: int, n: int, vectors: bool) -> list[tuple[int, ...]]:
    return [(n,), (n, n)] if vectors else [(n,)]


def _eig_kernel(a: Array, *, vectors: bool) -> Any:
    """On the host, since CuPy 13 has no eig. Always complex, so that all ranks have one dtype."""
    host, dtype = to_device(a, "cpu"), _eig_dtype(a)
    found = local_linalg("eig", host) if vectors else [local_linalg("eigvals", host)]
    parts = [to_device(part.astype(dtype), device_of(a)) for part in found]
    return parts if vectors else parts[0]


def _eig_dtype(a: Array, **_: Any) -> np.dtype:
    return np.promote_types(np.linalg.eigvals(np.ones((1, 1), a.dtype)).dtype, np.complex64)


def _eig_gradient(g: Any, out: Any, a: Any, vectors: bool) -> tuple[Any]:
    if vectors and g[1] is not None:
        raise UsageError("eig: only the eigenvalues have a gradient; detach the vectors, or use eigh")
    g_values, basis = (g[0], out[1]) if vectors else (g, _eig(a, vectors=True)[1])
    return (np.linalg.solve(basis.mT, g_values[..., None] * basis.mT),)


_eig = matrix_op("eig", _eig_shapes, kernel=_eig_kernel, dtype=_eig_dtype, gradient=_eig_gradient)


def _real_if_numpy_is(a: Any, values: Any, *others: Any) -> list[Any]:
    """NumPy gives real results where all eigenvalues of a real matrix are real, up to some version."""
    may_be_real = np.linalg.eigvals(np.ones((1, 1), a.dtype)).dtype.kind != "c"
    is_real = may_be_real and read((values.imag == 0).all(), "eig")
    return [x.real.copy() if is_real else x for x in (values, *others)]


@composes(np.linalg.eig)
def eig(a: Any) -> Any:
    return _EigResult(*_real_if_numpy_is(a, *never_silently_gathered(_eig, "eig", a, vectors=True)))


@composes(np.linalg.eigvals)
def eigvals(a: Any) -> Any:
    return _real_if_numpy_is(a, never_silently_gathered(_eig, "eigvals", a, vectors=False))[0]
