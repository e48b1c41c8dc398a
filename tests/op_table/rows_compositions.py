"""NumPy's functions that are made of other ops. Their options and corners are in ops/test_compositions.py."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.op_table.harness import Row, bools, integers, positive, real
from tests.op_table.rows_linalg import may_gather, of_complex, well_conditioned
from tests.support import without_fallback

KNOTS = np.sort(real(4, low=-1.5, high=1.5, seed=3))


def row(name, function, *arguments, layouts=1, **options):
    return Row(name, without_fallback()(function), *arguments, layouts=layouts, **options)


def written(write):
    def function(x, *others):
        x = x.copy()
        write(x, *others)
        return x

    return function


def thin_svd(a):
    return *np.linalg.svd(a, full_matrices=False), np.linalg.svdvals(a)


ROWS = [
    row("repeat and tile", lambda x: (np.repeat(x, 2, 0), np.tile(x, (2, 5)), np.resize(x, 8)), real(3, 2)),
    row("kron and vander", lambda x, y: (np.kron(x, y), np.vander(y, 4)), real(2, 2), real(3)),
    row("meshgrid", np.meshgrid, real(5), real(3)),
    row("block", lambda x, y: (np.block([[x, y], [y, x]]), np.rot90(np.dstack([x, y]))), *[real(3, 2)] * 2),
    row("windows", lambda x: sliding_window_view(x, (3, 2)), real(5, 3), layouts=None),
    row("convolve", np.convolve, real(7), real(3), layouts=None),
    row(
        "correlate",
        lambda x, y: (np.correlate(y + 1j, x * 1j, "same"), np.correlate(x, y)),
        real(6),
        real(4),
    ),
    row("gradient", lambda f, x: np.gradient(f, x.cumsum(), 0.5, edge_order=2), real(4, 3), positive(4)),
    row("trapezoid and unwrap", lambda y, x: (np.trapezoid(y, x), np.unwrap(3 * y)), real(2, 5), real(5)),
    row("delete and insert", lambda x, v: np.insert(np.delete(x, [0, 3]), [1, 3], v), real(5), real(2)),
    row("compress", lambda keep, x: np.compress(keep, x, 0), bools(4), real(5, 2)),
    row("put", written(lambda x, v: np.put(x, [5, -2, 0], v)), real(3, 2), real(2)),
    row("place", written(lambda x, v: np.place(x, x > 0, v)), real(3, 2), real(2)),
    row("fill_diagonal", written(np.fill_diagonal), real(3, 4), real(2)),
    row("flat indices", lambda i: np.ravel_multi_index(np.unravel_index(i, (2, 5)), (3, 7)), integers(5)),
    row("sets", lambda x, y: (np.setxor1d(x, y), np.setdiff1d(x, y)), integers(7), integers(4)),
    row("lexsort", lambda x, y: np.lexsort((x, y)), integers(7), integers(7, high=2)),
    row("repeat by counts", np.repeat, real(5), integers(5, high=3)),
    row("select", lambda x, y: np.select([x > 1, y < 0], [x, y], 3), real(5), real(2, 5)),
    row("choose", lambda i, x: np.choose(i, [x, 2, -x]), integers(5, high=3), real(5)),
    row("digitize", np.digitize, real(5, 3), KNOTS, layouts=None),
    row("interp", np.interp, real(5, 2), KNOTS, real(4), layouts=None),
    row("sinc, i0 and cross", lambda x: (np.sinc(x), np.i0(x), np.cross(x, [1, 2, 4])), real(2, 3)),
    row("bits", lambda b: np.unpackbits(np.packbits(b, 1), 0), bools(2, 19)),
    row("view", lambda x: (x.view("i2"), x.view("u8"), x.byteswap()), integers(3, 4, dtype="i4"), layouts=6),
    row("spacing", lambda a, b: (np.linspace(a, b, 3), np.geomspace(a, b, 3)), positive(3), positive()),
    row("polynomials", lambda p, x: np.polyval(np.polyint(np.polyder(p)), x), real(3), real(5)),
    row("polyfit", lambda x, y: np.polyfit(x, y, 1), real(6), real(6, seed=1), layouts=4),
    row("cov", lambda x, w: (np.cov(x.T, aweights=w), np.corrcoef(x.T)), real(5, 2), positive(5)),
    row(
        "histogram2d",
        lambda x, y, w: np.histogram2d(x, y, (2, 3), weights=w),
        *(real(7, seed=seed) for seed in range(3)),
        gradient=[2],
    ),
    row("nanargmax", lambda x: np.nanargmax(np.where(x > 1.5, np.nan, x), 0), real(5, 3)),
    row("reduceat", lambda x: np.add.reduceat(x, [1, 2, 5]), real(7, 2), layouts=None),
    row(
        "reduceat of extremes and products",
        lambda x: (np.maximum.reduceat(x, [1, 3]), np.multiply.reduceat(x, [0, 4])),
        real(6),
        layouts=4,
    ),
    row("tall svd", thin_svd, real(7, 2)),
    row("wide svd", lambda x, y: tuple(map(abs, thin_svd(x + 1j * y))), real(2, 5), real(2, 5, seed=1)),
    row("lstsq", np.linalg.lstsq, real(6, 2), real(6, 2, seed=1)),
    row("pinv", lambda x, y: np.linalg.pinv(x + 1j * y), real(5, 2), real(5, 2, seed=1)),
    row("multi_dot", lambda a: np.linalg.multi_dot([a[0], np.linalg.matrix_power(a, 3), a]), real(3, 3)),
    Row("pinv of a stack", of_complex(np.linalg.pinv), real(2, 2, 3), real(2, 2, 3, seed=1), layouts=2),
    Row("slogdet", of_complex(np.linalg.slogdet), well_conditioned(3, 2, 2), real(3, 2, 2), layouts=2),
    Row("eigvalsh", may_gather(np.linalg.eigvalsh), real(3, 2, 2), layouts=2),
    Row("eigvals", may_gather(lambda a: np.linalg.eigvals(a) ** 3 @ np.ones(2)), real(3, 2, 2), layouts=2),
]
