"""np.linalg on matrices that a rank holds whole: replicated ones, or a stack that is sharded by matrix."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.errors import ShardwiseError, UsageError
from shardwise.layout import Shape
from shardwise.ops.composing import composes
from shardwise.ops.released import as_released
from shardwise.ops.whole_axes import never_silently_gathered
from shardwise.rules import Signature
from shardwise.runtime.dispatch import Function
from shardwise.runtime.operands import lift
from shardwise.runtime.registry import implements
from shardwise.runtime.tensor import DistTensor

# NumPy keeps its named tuples in a private module.
_SlogdetResult = type(np.linalg.slogdet([[1.0]]))
_EighResult = type(np.linalg.eigh([[1.0]]))


class LinAlgError(ShardwiseError, np.linalg.LinAlgError):
    """A matrix is not square, is singular, or is otherwise unfit for a factorization."""


def local_linalg(name: str, *blocks: Array, **options: Any) -> Any:
    xp, checked = array_module(blocks[0]), nullcontext()
    if xp is not np:
        import cupyx

        # Otherwise a singular matrix silently gives NaN.
        checked = cupyx.errstate(linalg="raise")
    try:
        with checked:
            return getattr(xp.linalg, name)(*blocks, **options)
    except np.linalg.LinAlgError as error:
        raise LinAlgError(f"{name}: {error}") from None


def linalg_dtypes(name: str) -> Callable[..., Any]:
    def dtypes(*samples: Array, **options: Any) -> Any:
        found = getattr(np.linalg, name)(*(np.ones((1, 1), sample.dtype) for sample in samples), **options)
        return tuple(part.dtype for part in found) if isinstance(found, tuple) else found.dtype

    return dtypes


def matrix_op(
    name: str, results: Callable[..., list[Shape]], square: bool = True, **declared: Any
) -> Function:
    """`results(rows, columns, **options)` gives the shapes of what one matrix yields."""

    def signature(a: Shape, **options: Any) -> Signature:
        require_matrices(a, square)
        stack, shapes = tuple(range(len(a) - 2)), results(*a[-2:], **options)
        outputs = tuple(stack + (None,) * len(shape) for shape in shapes)
        return Signature(((*stack, None, None),), outputs, tuple(a[:-2] + shape for shape in shapes))

    def kernel(a: Array, **options: Any) -> Any:
        return local_linalg(name, a, **options)

    return Function(
        name, signature, **{"kernel": kernel, "dtype": linalg_dtypes(name), **declared}, raises=True
    )


def require_matrices(shape: Shape, square: bool) -> None:
    if len(shape) < 2 or (square and shape[-2] != shape[-1]):
        raise LinAlgError(
            f"expected a{' square' * square} matrix or a stack of them, but the shape is {shape}"
        )


def adjoint(x: Any) -> Any:
    return x.mT.conj() if x.dtype.kind == "c" else x.mT


def _solve_signature(a: Shape, b: Shape) -> Signature:
    require_matrices(a, square=True)
    return Signature.parse("...nn,...nk->...nk", (a, b), whole="n")


def _solve_blocks(a: Array, b: Array) -> Array:
    # CuPy broadcasts no stacks.
    xp, stack = array_module(a), np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return local_linalg("solve", *(xp.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b)))


def _solve_gradient(g: DistTensor, x: DistTensor, a: DistTensor, _: Any) -> tuple[Any, Any]:
    for_b = solve_op(a.mT, g)
    return lambda: -(for_b @ x.mT), for_b


def _cholesky_gradient(g: DistTensor, factor: DistTensor, _: Any) -> tuple[Any]:
    # Only the lower triangle is read, so it takes the gradient of both.
    lower = _halved_lower(factor.mT @ g)
    both = solve_op(factor.mT, solve_op(adjoint(factor), lower.mT).mT)
    return (_halved_lower(both + adjoint(both)),)


def _halved_lower(x: Any) -> Any:
    return (np.tril(x) + np.tril(x, -1)) / 2


def _eigh_gradient(g: Any, out: Any, _: Any, UPLO: str) -> tuple[Any]:
    (g_values, g_vectors), (values, vectors) = g, out
    same = np.eye(values.shape[-1], dtype=bool)
    terms = [] if g_values is None else [g_values[..., None] * same]
    if g_vectors is not None:
        gaps = np.where(same, np.inf, values[..., None, :] - values[..., None])
        terms.append((vectors.mT @ g_vectors) / gaps)
    both = vectors.conj() @ sum(terms[1:], terms[0]) @ vectors.mT
    both = both + adjoint(both)
    return (_halved_lower(both) if UPLO == "L" else _halved_lower(both.mT).mT,)


def _svd_gradient(g: Any, out: Any, a: DistTensor, full_matrices: bool, compute_uv: bool) -> tuple[Any]:
    g_u, g_s, g_vh = g if compute_uv else (None, g, None)
    if not compute_uv or (full_matrices and a.shape[-2] != a.shape[-1]):
        if g_u is not None or g_vh is not None:
            raise UsageError("svd: the extra singular vectors have no gradient; pass full_matrices=False")
        out = svd_op(a, full_matrices=False, compute_uv=True)
    u, s, vh = out
    terms = [] if g_s is None else [u * g_s[..., None, :] @ vh]
    if g_u is not None:
        terms.append(_through_left_vectors(g_u.conj(), u, s) @ vh)
    if g_vh is not None:
        terms.append(u @ adjoint(_through_left_vectors(g_vh.mT, adjoint(vh), s)))
    return (sum(terms[1:], terms[0]).conj(),)


def _through_left_vectors(g: Any, u: Any, s: Any) -> Any:
    """A turn within the span of `u`, and a move out of it. For conjugated gradients."""
    within, row = adjoint(u) @ g, s[..., None, :]
    # On the diagonal is a complex vector's phase, which u and v share equally.
    gaps = np.where(np.eye(s.shape[-1], dtype=bool), 4 * row**2, row**2 - s[..., None] ** 2)
    return u @ ((within - adjoint(within)) / gaps * row) + (g - u @ within) / row


def _slogdet_gradient(g: Any, out: Any, a: DistTensor) -> tuple[Any]:
    """The logarithm of a complex determinant has the sign's phase as its imaginary part."""
    g_sign, g_size = (np.zeros_like(x) if given is None else given for given, x in zip(g, out, strict=True))
    weight = g_size + 1j * (g_sign * out[0]).imag if a.dtype.kind == "c" else g_size
    return (weight[..., None, None] * _inv(a).mT,)


def _svd_shapes(m: int, n: int, *, full_matrices: bool, compute_uv: bool) -> list[Shape]:
    k = min(m, n)
    return [(k,)] if not compute_uv else [(m, m), (k,), (n, n)] if full_matrices else [(m, k), (k,), (k, n)]


solve_op = Function(
    "solve",
    _solve_signature,
    _solve_blocks,
    gradient=_solve_gradient,
    saves=(0, "out"),
    dtype=linalg_dtypes("solve"),
    raises=True,
)
_inv = matrix_op(
    "inv", lambda m, n: [(n, n)], gradient=lambda g, out, _: (-(out.mT @ g @ out.mT),), saves=("out",)
)
_det = matrix_op(
    "det", lambda m, n: [()], gradient=lambda g, out, a: ((g * out)[..., None, None] * _inv(a).mT,)
)
_cholesky = matrix_op("cholesky", lambda m, n: [(n, n)], gradient=_cholesky_gradient, saves=("out",))
_eigh = matrix_op("eigh", lambda m, n, UPLO: [(n,), (n, n)], gradient=_eigh_gradient, saves=("out",))
_eigvalsh = matrix_op(
    "eigvalsh", lambda m, n, UPLO: [(n,)], saves=(0,),
    gradient=lambda g, _, a, UPLO: _eigh_gradient((g, None), _eigh(a, UPLO=UPLO), a, UPLO),
)  # fmt: skip
_slogdet = matrix_op("slogdet", lambda m, n: [(), ()], gradient=_slogdet_gradient)
svd_op = matrix_op("svd", _svd_shapes, square=False, gradient=_svd_gradient)


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> DistTensor:
    a, b = lift((a, b), "solve")
    if b.ndim == 1:
        return solve(a, b[:, None]).squeeze(-1)
    return never_silently_gathered(solve_op, "solve", a, b)


@implements(np.linalg.inv)
def inv(a: DistTensor) -> DistTensor:
    return never_silently_gathered(_inv, "inv", a)


@implements(np.linalg.det)
def det(a: DistTensor) -> DistTensor:
    return never_silently_gathered(_det, "det", a)


@implements(np.linalg.cholesky)
def cholesky(a: DistTensor, *, upper: bool = False) -> DistTensor:
    if upper:
        require_matrices(a.shape, square=True)
        return as_released("cholesky", a, lambda: cholesky(a.mT).mT)
    return never_silently_gathered(_cholesky, "cholesky", a)


@implements(np.linalg.eigh)
def eigh(a: DistTensor, UPLO: str = "L") -> Any:
    return _EighResult(*never_silently_gathered(_eigh, "eigh", a, UPLO=UPLO.upper()))


@composes(np.linalg.eigvalsh)
def eigvalsh(a: DistTensor, UPLO: str = "L") -> Any:
    return never_silently_gathered(_eigvalsh, "eigvalsh", a, UPLO=UPLO.upper())


@composes(np.linalg.slogdet)
def slogdet(a: DistTensor) -> Any:
    return _SlogdetResult(*never_silently_gathered(_slogdet, "slogdet", a))
