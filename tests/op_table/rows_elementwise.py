"""Elementwise functions that are not ufuncs."""

import numpy as np

from tests.op_table.harness import Row, bools, complexes, integers, real

SPECIAL = np.array([np.nan, np.inf, -np.inf, 1.5, 0.0])

ROWS = [
    Row("where", np.where, bools(5, 3), real(5, 1), real(3)),
    Row("where with numbers", lambda x: np.where(x > 0, x, 0.5), real(5, dtype=np.float32), layouts=3),
    Row("clip", np.clip, real(5, 3), real(3, low=-1, high=0), real(5, 1, low=-0.5, high=1), layouts=8),
    Row("clip on one side", lambda x: (x.clip(max=0.5), np.clip(x, -0.5, None)), real(5), layouts=3),
    Row("clip of integers", lambda x: x.clip(2, 1000), integers(5, dtype=np.int8), layouts=3),
    Row("round", lambda x: x.round(1), real(5), layouts=4),
    Row("nan_to_num", lambda x: np.nan_to_num(x, posinf=9), SPECIAL, gradient=False, layouts=4),
    Row("nan_to_num of finite values", np.nan_to_num, real(5), layouts=2),
    Row("infinities", lambda x: (np.isposinf(x), np.isneginf(x)), SPECIAL, layouts=2),
    Row("parts", lambda z: (z.real, z.imag, np.isreal(z), np.iscomplex(z)), complexes(5), layouts=5),
    Row("parts of reals", lambda x: (x.real, x.imag, np.fix(x)), real(5), layouts=2, gradient=False),
    Row(
        "through complex values",
        lambda x, y: ((z := (x + 1j * y) * (2 - 1j)).real, z.imag),
        real(5),
        real(5, seed=1),
        layouts=4,
    ),
    Row("isclose", lambda x, y: np.isclose(x, y, atol=1), real(5, 3), real(3), layouts=6),
    Row("isclose of NaN", lambda x: np.isclose(x, x, equal_nan=True), SPECIAL, layouts=2),
]
