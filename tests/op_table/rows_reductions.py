"""Reductions, scans and histograms."""

import numpy as np

from tests.op_table.harness import Row, bools, complexes, integers, positive, real

WITH_NAN = np.where(integers(5, 3) < 3, np.nan, real(5, 3))
WITH_NAN[1] = np.nan
WITH_ZEROS = real(5, 3) * np.array([[1, 1, 1], [1, 0, 0], [1, 1, 1], [1, 1, 0], [1, 1, 1]])
TIES = integers(5, 3, high=3)
norm = np.linalg.norm


def each_way(function, **options):
    return lambda x: (
        function(x, **options),
        function(x, axis=0, **options),
        function(x, axis=-1, keepdims=True, **options),
    )


def along_both(function):
    return lambda x: (function(x, axis=0), function(x, axis=1))


ROWS = [
    Row("sum", each_way(np.sum), real(5, 3)),
    Row("sum over two of three axes", lambda x: x.sum((0, 2)), real(3, 2, 5), layouts=8),
    Row("sum widens", each_way(np.sum), integers(5, 3, high=127, dtype=np.int8), layouts=4),
    Row("sum of bools", np.sum, bools(5, 3), layouts=4),
    Row("sum of halves", each_way(np.sum), real(5, 3, dtype=np.float16), layouts=3),
    Row("sum with options", lambda x, m: np.sum(x, 0, where=m, initial=4), real(5, 3), bools(3), layouts=4),
    Row(
        "of nothing",
        lambda x: (x.sum(0), x.prod(), x.any(), x.all(0), x.max(1), np.max(x, initial=2)),
        real(0, 3),
        layouts=3,
    ),
    Row(
        "of a 0-D tensor",
        lambda x: (x.sum(), x.mean(), x.max(), x.argmax(), x.std(), x.cumsum()),
        real(),
        layouts=3,
    ),
    Row("mean", each_way(np.mean), real(5, 3), layouts=8),
    Row("mean of integers", each_way(np.mean), integers(5, 3), layouts=3),
    Row("mean with where", lambda x: np.mean(x, 0, where=x > -1), real(5, 3), layouts=3),
    Row("prod", along_both(np.prod), WITH_ZEROS),
    Row("prod of integers", np.prod, integers(5, low=1, dtype=np.int8), layouts=4),
    Row("max", each_way(np.max), real(5, 3)),
    Row("min", each_way(np.min), real(5, 3), layouts=6),
    Row("extremes with NaN", lambda x: (x.max(0), x.min(1)), WITH_NAN, gradient=False, layouts=4),
    Row("max with options", lambda x: np.max(x, 1, where=x < 1, initial=-0.5), real(5, 3), layouts=3),
    Row("any and all", lambda x: (x.any(0), x.all(0), x.any(), np.all(x, 1, where=x > 0)), TIES),
    Row("any and all of bools", lambda x: (x.any(), x.all()), bools(3)),
    Row("argmax", each_way(np.argmax), TIES),
    Row("argmin", each_way(np.argmin), real(5, 3), layouts=6),
    Row("argmax with NaN", each_way(np.argmax), WITH_NAN, layouts=6),
    Row("argmin at the bound", np.argmin, np.full(3, np.inf), layouts=4),
    Row("var", each_way(np.var), real(5, 3)),
    Row("std", each_way(np.std, ddof=1), real(5, 3), layouts=4),
    Row(
        "var around a large mean",
        each_way(np.var),
        real(5, 3) + 1e9,
        gradient=False,
        layouts=3,
        tolerance=1e-9,
    ),
    Row(
        "var of other dtypes",
        lambda x, z, h: (x.var(), z.std(), h.var()),
        integers(5),
        complexes(5),
        real(5, dtype=np.float16),
        layouts=3,
    ),
    Row("norm", each_way(norm), real(5, 3), layouts=6),
    Row(
        "vector norms", lambda x: [norm(x, order) for order in (1, 3, np.inf, -np.inf, 0)], real(5), layouts=2
    ),
    Row(
        "matrix norms", lambda x: [norm(x, order) for order in (1, -1, np.inf, "fro")], real(5, 3), layouts=2
    ),
    Row("complex norm", lambda x, y: norm(x + 1j * y), real(5), real(5, seed=1), layouts=2),
    Row("count_nonzero and ptp", lambda x: (np.count_nonzero(x, 0), np.ptp(x, 1)), TIES, layouts=3),
    Row("average", lambda x, w: np.average(x, 0, w, returned=True), real(5, 3), positive(5), layouts=4),
    *(
        Row(function.__name__, along_both(function), WITH_NAN, gradient=False, layouts=2)
        for function in (
            np.nansum,
            np.nanprod,
            np.nanmean,
            np.nanmax,
            np.nanmin,
            np.nanvar,
            np.nanstd,
            np.nancumsum,
        )
    ),
    Row(
        "ufunc.reduce",
        lambda x: (np.add.reduce(x), np.maximum.reduce(x, 1), np.logical_or.reduce(x > 1)),
        real(5, 3),
        layouts=3,
    ),
    Row("cumsum", along_both(np.cumsum), real(7, 3)),
    Row("cumsum of everything", np.cumsum, integers(5, 3, high=127, dtype=np.int8), layouts=4),
    Row("cumulative_sum", lambda x: np.cumulative_sum(x, include_initial=True), real(7), layouts=3),
    Row("cumprod", along_both(np.cumprod), WITH_ZEROS, layouts=6),
    Row("running extremes", lambda x: (np.maximum.accumulate(x), np.minimum.accumulate(x)), integers(9)),
    Row("histogram", lambda x: np.histogram(x, 4), real(5, 3), gradient=False),
    Row(
        "histogram of float32", lambda x: np.histogram(x, 7, (-1, 1.3)), real(9, dtype=np.float32), layouts=3
    ),
    Row("histogram of integers", lambda x: np.histogram(x, density=True), integers(3), layouts=3),
    Row(
        "weighted histogram",
        lambda x, w: np.histogram(x, [-1, 0, 0.5, 2], weights=w),
        real(7),
        real(7, seed=1),
        gradient=[1],
    ),
    Row("bincount", lambda x: (np.bincount(x), np.bincount(x, minlength=12)), integers(3)),
    Row("weighted bincount", np.bincount, integers(7, high=4), real(7)),
]
