"""Every ufunc of NumPy, those of SciPy that have a gradient, their options, and writing in place."""

import numpy as np
from scipy import special

from shardwise.ops.elementwise.gradients import gradient_table
from tests.op_table.harness import Row, bools, complexes, integers, positive, real

UFUNCS = {
    ufunc.__name__: ufunc
    for ufunc in vars(np).values()
    if isinstance(ufunc, np.ufunc) and ufunc.signature is None and ufunc is not np.isnat
}
ARITHMETIC = ("add", "subtract", "multiply", "divide")
LINEAR = ("negative", "positive", "conjugate")
DOMAINS = {
    **dict.fromkeys(["sqrt", "log", "log2", "log10", "log1p", "power", "float_power"], (0.3, 2.5)),
    **dict.fromkeys(["arcsin", "arccos", "arctanh", "tan"], (-0.9, 0.9)),
    **dict.fromkeys(["logit", "ndtri", "erfinv", "erfcinv"], (0.1, 0.9)),
    "arccosh": (1.2, 3),
}
BY_SECOND_ONLY = ("jv", "yv", "iv", "kv", "gammainc", "gammaincc")


def numpy_row(name, ufunc):
    """They share one signature, which the arithmetic ones take through every layout."""
    low, high = DOMAINS.get(name, (-2, 2))
    if name == "ldexp":
        arguments = real(5), integers(5, high=4)
    elif any(loop.startswith("d") for loop in ufunc.types):
        arguments = [real(5, low=low, high=high, seed=seed) for seed in range(ufunc.nin)]
    else:
        arguments = [integers(5, seed=seed) for seed in range(ufunc.nin)]
    return Row(name, ufunc, *arguments, layouts=None if name in LINEAR else 1)


def scipy_row(name):
    ufunc, (low, high) = getattr(special, name), DOMAINS.get(name, (0.3, 2.5))
    arguments = [real(5, low=low, high=high, seed=seed) for seed in range(ufunc.nin)]
    return Row(f"scipy {name}", ufunc, *arguments, gradient=name not in BY_SECOND_ONLY or [1], layouts=1)


def through_complex(*names):
    def function(x, y):
        return [getattr(np, name)(x + 1j * y) for name in names]

    return Row(f"complex {names[0]} and others", function, real(5), real(5, seed=1), layouts=1)


def in_place(method):
    return lambda x, y: getattr(x.copy(), method)(y)


def shifted_in_place(x):
    x = x.copy()
    x += 3
    x -= np.arange(3)
    x *= 2
    return np.subtract(1, x, out=x)


ROWS = [
    *(Row(name, UFUNCS[name], real(5, 3), positive(5, 3)) for name in ARITHMETIC),
    *(numpy_row(name, ufunc) for name, ufunc in UFUNCS.items() if name not in ARITHMETIC),
    *map(scipy_row, gradient_table(special.erf)),
    Row(
        "scipy, without a gradient",
        special.betainc,
        positive(5),
        positive(5),
        real(5, low=0, high=1),
        gradient=False,
        layouts=2,
    ),
    through_complex("absolute", "sign", "conjugate", "angle", "square", "sqrt", "reciprocal", "exp", "log"),
    through_complex("sin", "cos", "tanh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"),
    Row("broadcast", lambda x, y: x * y + y, real(5, 1), real(2, 1, 3), layouts=10),
    Row("numbers", lambda x: (x + 4, 2 - x, 3 / x, 2.0**x, x % 0.75), real(5), layouts=5),
    Row("weak numbers", lambda x: (x * 2.5, x + 1), real(5, dtype=np.float32), layouts=3),
    Row("powers", lambda x: (x**2, x**0.5, x**-1, x**3, x**0), positive(5), layouts=3),
    Row("powers of integers", lambda x: (x**2, x**0.5, x**2.0), integers(5), layouts=3),
    Row(
        "mixed dtypes",
        lambda x, y: (x + y, x * y),
        integers(5, dtype=np.int8),
        real(5, dtype=np.float32),
        layouts=5,
    ),
    Row("sums of bools", lambda x, y: (x + y, x * y), bools(5), bools(5, seed=1), layouts=5),
    Row("astype", lambda x: (x.astype(np.float32), x.astype(int), x.astype(bool)), real(5), gradient=False),
    Row("astype to complex", lambda x: x.astype(complex), real(5), layouts=3),
    Row("dtype=", lambda x: np.multiply(x, 100, dtype=np.int64), integers(5, dtype=np.int8), layouts=3),
    Row(
        "where=",
        lambda x, y: np.divide(x, y, out=np.ones_like(x), where=y > 0),
        real(5, 3),
        real(3),
        layouts=5,
    ),
    Row("outer", np.subtract.outer, real(5), real(3), layouts=4),
    Row("+=", in_place("__iadd__"), real(5, 3), real(5, 3, seed=1)),
    Row("-= broadcast", in_place("__isub__"), real(5, 3), real(3), layouts=8),
    Row("*=", in_place("__imul__"), real(5, 3), real(5, 1), layouts=8),
    Row("**=", in_place("__ipow__"), positive(5), real(5), layouts=4),
    Row("+= of a wider dtype", in_place("__iadd__"), real(5, dtype=np.float32), real(5), gradient=False),
    Row("+= of a narrower dtype", in_place("__iadd__"), complexes(5), integers(5, dtype=np.int32)),
    Row("@=", in_place("__imatmul__"), real(5, 3), real(3, 3), layouts=4),
    Row("in place with numbers", shifted_in_place, real(5, 3), layouts=8),
    Row("out= of a larger shape", lambda x, y: np.exp(x, out=y.copy()), real(3), real(5, 3), layouts=6),
    Row("out= twice", lambda x, y: np.divmod(x, 0.75, out=(y.copy(), y.copy())), real(5), real(5), layouts=3),
    Row("out= of a function", lambda x, y: np.sum(x, 1, None, y.copy()), real(5, 3), real(5), layouts=4),
]
