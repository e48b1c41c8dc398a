"""NumPy's ufuncs in the printers' primitives, with NumPy's results for NaN, infinity and integer corners."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise.graph.codegen.expressions import Apply, Constant, Expression

BOOL = np.dtype(bool)
_COMPARISONS = ("lt", "le", "eq", "ne")

LIBRARY = {
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "hypot")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{"power": "pow", "erf": "erf", "erfc": "erfc", "ndtr": "erfc", "expit": "exp"},
}
"""The C library's names. These round otherwise than NumPy's do."""


def apply(name: str, *arguments: Any) -> Expression:
    """Plain numbers take the dtype of the last argument that has one."""
    dtype = next(x.dtype for x in reversed(arguments) if isinstance(x, Expression))
    made = tuple(x if isinstance(x, Expression) else Constant(dtype, x) for x in arguments)
    if name in _COMPARISONS and dtype == BOOL:
        made = tuple(cast(x, np.dtype(np.uint8)) for x in made)
    return Apply(BOOL if name in _COMPARISONS else dtype, name, made)


def can_cast(source: np.dtype, target: np.dtype) -> bool:
    """What NumPy makes of a float outside an unsigned type's range depends on its compiler."""
    return not (source.kind == "f" and target.kind == "u")


def cast(x: Expression, dtype: np.dtype) -> Expression:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return apply("ne", x, 0)
    if x.dtype.kind != "f" or dtype.kind == "f":
        return Apply(dtype, "cast", (x,))
    # As x86 does it: NaN, and all that is out of range, becomes the lowest integer.
    wide: Any = np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)
    fits = apply("lt", apply("abs", x), -float(np.iinfo(wide).min))
    converted = Apply(wide, "cast", (apply("select", fits, x, 0),))
    return cast(apply("select", fits, converted, np.iinfo(wide).min), dtype)


def _is_nan(x: Expression) -> Expression:
    return apply("ne", x, x)


def _extreme(wins: Callable[[Any, Any], Expression]) -> Callable[..., Expression]:
    def pick(a: Expression, b: Expression) -> Expression:
        keeps = apply("or", wins(a, b), _is_nan(a)) if a.dtype.kind == "f" else wins(a, b)
        return apply("select", keeps, a, b)

    return pick


maximum, minimum = _extreme(lambda a, b: apply("lt", b, a)), _extreme(lambda a, b: apply("lt", a, b))


def _sign(x: Expression) -> Expression:
    zero_or_nan = apply("select", apply("eq", x, 0), 0, x)
    negative = zero_or_nan if x.dtype.kind == "u" else apply("select", apply("lt", x, 0), -1, zero_or_nan)
    return apply("select", apply("lt", 0, x), 1, negative)


def _floored(a: Expression, b: Expression) -> tuple[Expression, Expression]:
    """Python's quotient and remainder of integers, and 0 for a divisor of 0. No division may trap."""
    is_zero = apply("eq", b, 0)
    if a.dtype.kind == "u":
        divisor = apply("select", is_zero, 1, b)
        return apply("select", is_zero, 0, apply("div", a, divisor)), apply("rem", a, divisor)
    is_minus_one = apply("eq", b, -1)
    divisor = apply("select", apply("or", is_zero, is_minus_one), 1, b)
    quotient, rest = apply("div", a, divisor), apply("rem", a, divisor)
    is_short = apply("and", apply("ne", rest, 0), apply("lt", apply("xor", rest, b), 0))
    quotient = apply(
        "select", is_minus_one, apply("sub", 0, a), apply("sub", quotient, cast(is_short, a.dtype))
    )
    return apply("select", is_zero, 0, quotient), apply("select", is_short, apply("add", rest, b), rest)


def _floored_floats(a: Expression, b: Expression) -> tuple[Expression, Expression]:
    """The same for floats, from C's exact remainder, which has the sign of `a`."""
    rest, ratio = apply("rem", a, b), apply("div", a, b)
    has_rest = apply("ne", rest, 0)
    is_short = apply("and", has_rest, apply("xor", apply("lt", b, 0), apply("lt", rest, 0)))
    near = apply("sub", apply("div", apply("sub", a, rest), b), cast(is_short, a.dtype))
    below = apply("floor", near)
    quotient = apply("select", apply("lt", 0.5, apply("sub", near, below)), apply("add", below, 1), below)
    quotient = apply("select", apply("eq", near, 0), apply("copysign", 0, ratio), quotient)
    rest = apply("select", is_short, apply("add", rest, b), rest)
    return (
        apply("select", apply("eq", b, 0), ratio, quotient),
        apply("select", has_rest, rest, apply("copysign", 0, b)),
    )


def _shift(name: str) -> Callable[..., Expression]:
    def shift(a: Expression, b: Expression) -> Expression:
        bits = 8 * a.dtype.itemsize
        fits = apply("lt", cast(b, np.dtype(f"u{a.dtype.itemsize}")), bits)
        beyond = apply(name, a, bits - 1) if (name, a.dtype.kind) == ("shr", "i") else 0
        return apply("select", fits, apply(name, a, apply("select", fits, b, 0)), beyond)

    return shift


def _primitive(name: str) -> Callable[..., Expression]:
    return lambda *arguments: apply(name, *arguments)


def _logical(name: str) -> Callable[..., Expression]:
    return lambda a, b: apply(name, cast(a, BOOL), cast(b, BOOL))


def _scaled(above: float, below: float) -> Callable[..., Expression]:
    return lambda x: apply("mul", x, x.dtype.type(above) / x.dtype.type(below))


def _normal_distribution(x: Expression) -> Expression:
    """In float64, as SciPy's, since the tail magnifies the rounding of the argument."""
    scaled = apply("mul", cast(x, np.dtype(np.float64)), -(0.5**0.5))
    return cast(apply("mul", apply("erfc", scaled), 0.5), x.dtype)


# By the kinds of dtype that each line serves.
_UFUNCS: dict[str, dict[str, Any]] = {
    "biuf": {
        "maximum": maximum,
        "minimum": minimum,
        "less": _primitive("lt"),
        "less_equal": _primitive("le"),
        "greater": lambda a, b: apply("lt", b, a),
        "greater_equal": lambda a, b: apply("le", b, a),
        "equal": _primitive("eq"),
        "not_equal": _primitive("ne"),
        **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
        "logical_not": lambda x: apply("eq", x, 0),
    },
    "iuf": {
        "add": _primitive("add"),
        "subtract": _primitive("sub"),
        "multiply": _primitive("mul"),
        "square": lambda x: apply("mul", x, x),
        "positive": lambda x: x,
        "conjugate": lambda x: x,
        "sign": _sign,
    },
    "f": {
        **{name: _primitive(name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
        **{name: _primitive(function) for name, function in LIBRARY.items()},
        **dict.fromkeys(("absolute", "fabs"), _primitive("abs")),
        **dict.fromkeys(("deg2rad", "radians"), _scaled(np.pi, 180)),
        **dict.fromkeys(("rad2deg", "degrees"), _scaled(180, np.pi)),
        "ndtr": _normal_distribution,
        "expit": lambda x: apply("div", 1, apply("add", 1, apply("exp", apply("neg", x)))),
        "divide": _primitive("div"),
        "floor_divide": lambda a, b: _floored_floats(a, b)[0],
        "remainder": lambda a, b: _floored_floats(a, b)[1],
        "fmod": _primitive("rem"),
        "negative": _primitive("neg"),
        "reciprocal": lambda x: apply("div", 1, x),
        "isnan": _is_nan,
        "isinf": lambda x: apply("eq", apply("abs", x), np.inf),
        "isfinite": lambda x: apply("lt", apply("abs", x), np.inf),
        "fmax": lambda a, b: apply("select", apply("or", apply("lt", b, a), _is_nan(b)), a, b),
        "fmin": lambda a, b: apply("select", apply("or", apply("lt", a, b), _is_nan(b)), a, b),
    },
    "iu": {
        "negative": lambda x: apply("sub", 0, x),
        "absolute": lambda x: apply("select", apply("lt", x, 0), apply("sub", 0, x), x),
        "floor_divide": lambda a, b: _floored(a, b)[0],
        "remainder": lambda a, b: _floored(a, b)[1],
        "left_shift": _shift("shl"),
        "right_shift": _shift("shr"),
        "invert": lambda x: apply("xor", x, ~x.dtype.type(0)),
    },
    "biu": {f"bitwise_{name}": _primitive(name) for name in ("and", "or", "xor")},
    "b": {"add": _primitive("or"), "multiply": _primitive("and"), "invert": lambda x: apply("xor", x, True)},
}


def ufunc(name: str, dtype: np.dtype) -> Callable[..., Expression] | None:
    """For arguments that all have this dtype."""
    return next(
        (table[name] for kinds, table in _UFUNCS.items() if dtype.kind in kinds and name in table), None
    )
