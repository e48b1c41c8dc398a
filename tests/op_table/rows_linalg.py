"""Contractions, factorizations, sorting and Fourier transforms."""

import warnings

import numpy as np

import shardwise as sw
from shardwise.errors import FallbackWarning
from tests.op_table.harness import Row, bools, complexes, integers, real


def einsum(equation):
    return lambda *operands: np.einsum(equation, *operands)


def may_gather(function):
    def quietly(*arguments):
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            return function(*arguments)

    return quietly


def of_complex(function):
    """Leaves are real, so a complex gradient is checked through its two parts."""
    return may_gather(lambda x, y: function(x + 1j * y))


def well_conditioned(*shape):
    return real(*shape) + 8 * np.eye(shape[-1])


def eigh(a, triangle="L"):
    values, vectors = np.linalg.eigh(a, triangle)
    return values, abs(vectors) ** 2


def svd(a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return np.linalg.svd(a).S, np.linalg.svd(a, compute_uv=False), u * s[..., None, :] ** 2 @ vh, abs(vh)


ROWS = [
    Row("einsum", einsum("ij,kj->ki"), real(5, 3), real(2, 3)),
    Row("einsum of heads", einsum("bsd,dthe->tbhse"), real(2, 2, 3), real(3, 2, 3, 1), layouts=6),
    Row("einsum, broadcast", einsum("...i,...ij,j->..."), real(2, 1, 3), real(3, 3, 2), real(1), layouts=4),
    Row(
        "einsum in bfloat16",
        einsum("ij,ij->i"),
        *[integers(3, 5).astype(sw.bfloat16)] * 2,
        reference=lambda x, y: (x.astype("f4") * y).sum(1).astype(sw.bfloat16),
        layouts=3,
    ),
    Row("dot of bools", np.dot, bools(3, 2), bools(2), layouts=4),
    Row("vdot", lambda x, y: np.vdot(x + 1j * y, x * 2j - y), real(3, 2), real(3, 2, seed=1), layouts=4),
    Row("outer", np.outer, real(5), real(3), layouts=4),
    Row("diagonal", np.diagonal, real(5, 5)),
    Row("trace of a stack", lambda x: np.trace(x, 1, 2, 0), real(4, 2, 3), layouts=4),
    Row("diag", np.diag, real(5)),
    Row("sort", lambda x: np.sort(x, 0), real(5, 3)),
    Row("sort, flattened", may_gather(lambda x: np.sort(x, None)), real(3, 2), layouts=4),
    Row("argsort", lambda x: np.argsort(x, stable=True), integers(3, 7, high=3)),
    Row("fft", np.fft.fft, real(3, 5)),
    Row("fft, padded", of_complex(lambda z: np.fft.fft(z, 6, 0, "ortho")), real(3, 2), real(3, 2), layouts=3),
    Row("ifft, cut", of_complex(lambda z: np.fft.ifft(z, 3)), real(2, 5), real(2, 5, seed=1), layouts=6),
    Row("rfft", lambda x: (np.fft.rfft(x), np.fft.rfft(x, 4, 0, "forward")), real(3, 5), layouts=6),
    Row(
        "irfft",
        of_complex(lambda z: (np.fft.irfft(z), np.fft.irfft(z, 7, 0), np.fft.irfft(z, 3, norm="ortho"))),
        real(3, 4),
        real(3, 4, seed=1),
        layouts=6,
    ),
    Row("hfft and ihfft", lambda x: (np.fft.hfft(x), np.fft.ihfft(x)), real(3, 4), layouts=3),
    Row("fftn", lambda z: np.fft.ifft2(np.fft.fftn(z)), complexes(3, 2, 5, dtype=np.complex64), layouts=6),
    Row("rfftn", lambda x: np.fft.irfftn(np.fft.rfft2(x), (3, 5), (1, 0)), real(5, 4), layouts=6),
    Row("fft of integers", may_gather(np.fft.fft), integers(5), layouts=3),
    Row("fftshift", lambda x: (np.fft.fftshift(x), np.fft.ifftshift(x, 0)), real(5, 3), layouts=3),
    Row("qr", np.linalg.qr, real(9, 3)),
    Row("qr with empty shards", np.linalg.qr, real(3, 2), layouts=6),
    Row("qr, complex", of_complex(np.linalg.qr), real(7, 2), real(7, 2, seed=1), layouts=4),
    Row("qr, wide", of_complex(np.linalg.qr), real(2, 3), real(2, 3, seed=1), layouts=3),
    Row("qr of a stack", lambda a: np.linalg.qr(a, "r"), real(3, 3, 2), layouts=4),
    Row("qr of integers", np.linalg.qr, integers(7, 2), layouts=3),
    Row("solve", may_gather(np.linalg.solve), well_conditioned(3, 3), real(2, 3, 2), layouts=6),
    Row("solve for a vector", may_gather(np.linalg.solve), well_conditioned(2, 3, 3), real(3), layouts=3),
    Row("inv and det", lambda a: (np.linalg.inv(a), np.linalg.det(a)), well_conditioned(3, 2, 2), layouts=5),
    Row("cholesky", of_complex(np.linalg.cholesky), well_conditioned(3, 3), real(3, 3, seed=1), layouts=4),
    Row("eigh", of_complex(eigh), real(2, 3, 3), real(2, 3, 3, seed=1), layouts=4),
    Row("eigh of the upper triangle", may_gather(lambda a: eigh(a, "U")), real(3, 3), layouts=2),
    Row("svd of a stack", svd, real(3, 2, 3), layouts=3),
    Row("svd, complex", of_complex(svd), real(3, 2), real(3, 2, seed=1), layouts=3),
]
