"""The gradients of ufuncs, a function for each input.

A function's parameters name what it needs of the output's gradient `g`, the inputs `x` and `y` and the
output `out`. Only that much is kept for the backward pass. None stands for an input without a gradient.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shardwise.backend.devices import Array, array_module
from shardwise.errors import UsageError
from shardwise.runtime.dispatch import declare
from shardwise.runtime.op import like_first

Table = dict[str, tuple[Callable[..., Any] | None, ...]]

_LN2, _LN10, _ROOT_PI = math.log(2), math.log(10), math.sqrt(math.pi)


def _masked_gradient(g: Any, _: Any, x: Any, keep: Any) -> tuple[Any, None]:
    return masked(g, keep), None


@declare("masked", "...,...->...", linear=((0,),), dtype=like_first, saves=(1,), gradient=_masked_gradient)
def masked(x: Array, keep: Array) -> Array:
    """`x` where `keep`, else 0. Unlike a product it drops infinities; unlike `where` it passes partials."""
    return array_module(x).where(keep, x, x.dtype.type(0))


def _flat(g: Any) -> Any:
    return np.zeros_like(g)


def _one_for_zero(x: Any) -> Any:
    return x + (x == 0)


def _share(g: Any, mine: Any, other: Any, out: Any) -> Any:
    """Of a maximum or minimum; equal inputs get half each."""
    return masked(g, out == mine) * np.where(out == other, out.dtype.type(0.5), out.dtype.type(1))


def _gap(x: Any, out: Any) -> Any:
    """x - out, and 0 where both are the same infinity."""
    apart = out != x
    return np.where(apart, x, 0) - masked(out, apart)


def _by_base(g: Any, x: Any, y: Any) -> Any:
    # x**0 is flat even at 0, where x**-1 is not finite.
    return g * (y * x ** (_one_for_zero(y) - 1))


def _sign_gradient(g: Any, x: Any, out: Any) -> Any:
    return (g * out).imag * (1j / _one_for_zero(x)) if x.dtype.kind == "c" else _flat(g)


def _signs(x: Any) -> Any:
    return np.conjugate(np.sign(x)) if x.dtype.kind == "c" else np.sign(x)


_POWER = (_by_base, lambda g, x, out: g * (out * np.log(_one_for_zero(x) * out.dtype.type(1))))
_EXTREME = (lambda g, x, y, out: _share(g, x, y, out), lambda g, x, y, out: _share(g, y, x, out))
_REMAINDER = (lambda g: g, lambda g, x, y: g * -(x // y))

NUMPY: Table = {
    "add": (lambda g: g, lambda g: g),
    "subtract": (lambda g: g, lambda g: -g),
    "multiply": (lambda g, y: g * y, lambda g, x: g * x),
    "divide": (lambda g, y: g / y, lambda g, y, out: g * (-out / y)),
    "negative": (lambda g: -g,),
    "positive": (lambda g: g,),
    "conjugate": (lambda g: np.conjugate(g),),
    "absolute": (lambda g, x: g * _signs(x),),
    "fabs": (lambda g, x: g * np.sign(x),),
    "sign": (_sign_gradient,),
    "copysign": (lambda g, x, out: g * (np.sign(x) * np.sign(out)), _flat),
    "reciprocal": (lambda g, out: g * -(out * out),),
    "square": (lambda g, x: g * (2 * x),),
    "sqrt": (lambda g, out: g * (0.5 / out),),
    "cbrt": (lambda g, out: g / (3 * out * out),),
    "power": _POWER,
    "float_power": _POWER,
    "exp": (lambda g, out: g * out,),
    "exp2": (lambda g, out: g * (out * _LN2),),
    "expm1": (lambda g, x: g * np.exp(x),),
    "log": (lambda g, x: g / x,),
    "log2": (lambda g, x: g / (x * _LN2),),
    "log10": (lambda g, x: g / (x * _LN10),),
    "log1p": (lambda g, x: g / (1 + x),),
    "logaddexp": (lambda g, x, out: g * np.exp(_gap(x, out)), lambda g, y, out: g * np.exp(_gap(y, out))),
    "logaddexp2": (lambda g, x, out: g * np.exp2(_gap(x, out)), lambda g, y, out: g * np.exp2(_gap(y, out))),
    "sin": (lambda g, x: g * np.cos(x),),
    "cos": (lambda g, x: g * -np.sin(x),),
    "tan": (lambda g, out: g * (1 + out * out),),
    "arcsin": (lambda g, x: g / np.sqrt((1 - x) * (1 + x)),),
    "arccos": (lambda g, x: g / -np.sqrt((1 - x) * (1 + x)),),
    "arctan": (lambda g, x: g / (1 + x * x),),
    "arctan2": (
        lambda g, x, y: g * (y / (length := _one_for_zero(np.hypot(x, y))) / length),
        lambda g, x, y: g * (-x / (length := _one_for_zero(np.hypot(x, y))) / length),
    ),
    "hypot": (lambda g, x, out: g * (x / _one_for_zero(out)), lambda g, y, out: g * (y / _one_for_zero(out))),
    "sinh": (lambda g, x: g * np.cosh(x),),
    "cosh": (lambda g, x: g * np.sinh(x),),
    "tanh": (lambda g, out: g * (1 - out * out),),
    "arcsinh": (lambda g, out: g / np.cosh(out),),
    "arccosh": (lambda g, out: g / np.sinh(out),),
    "arctanh": (lambda g, x: g / ((1 - x) * (1 + x)),),
    **dict.fromkeys(("deg2rad", "radians"), (lambda g: g * (math.pi / 180),)),
    **dict.fromkeys(("rad2deg", "degrees"), (lambda g: g * (180 / math.pi),)),
    **dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), _EXTREME),
    **dict.fromkeys(("floor", "ceil", "rint", "trunc", "spacing"), (_flat,)),
    "floor_divide": (_flat, _flat),
    "remainder": _REMAINDER,
    "divmod": _REMAINDER,
    "fmod": (lambda g: g, lambda g, x, y, out: g * np.rint((out - x) / y)),
    "modf": (lambda g: g,),
    "frexp": (lambda g, out: np.ldexp(g, -out[1]),),
    "ldexp": (lambda g, y: np.ldexp(g, y), None),
    "nextafter": (lambda g: g, _flat),
    "heaviside": (_flat, lambda g, x: masked(g, x == 0)),
}

# Of a ufunc with two outputs, the one that is not piecewise constant.
_SMOOTH_OUTPUT = {"divmod": 1, "modf": 0, "frexp": 0}


def _scipy_table(special: Any) -> Table:
    def bell(x: Any) -> Any:
        return np.exp(-(x * x)) * (2 / _ROOT_PI)

    def beta_slope(x: Any, y: Any) -> Any:
        return special.psi(x) - special.psi(x + y)

    def by_argument(function: Any, sign: int, scale: float) -> tuple[None, Callable[..., Any]]:
        """The recurrence of the Bessel functions of order x."""
        return None, lambda g, x, y: g * ((function(x - 1.0, y) + sign * function(x + 1.0, y)) * scale)

    def gamma_density(x: Any, y: Any) -> Any:
        return np.exp(special.xlogy(x - 1, y) - y - special.gammaln(x))

    return {
        **{name: NUMPY[name] for name in ("cbrt", "exp2", "expm1", "log1p")},
        "exp10": (lambda g, out: g * (out * _LN10),),
        "cosm1": NUMPY["cos"],
        "erf": (lambda g, x: g * bell(x),),
        "erfc": (lambda g, x: g * -bell(x),),
        "erfcx": (lambda g, x, out: g * (2 * x * out - 2 / _ROOT_PI),),
        "erfi": (lambda g, x: g * (np.exp(x * x) * (2 / _ROOT_PI)),),
        "erfinv": (lambda g, out: g / bell(out),),
        "erfcinv": (lambda g, out: g / -bell(out),),
        "dawsn": (lambda g, x, out: g * (1 - 2 * x * out),),
        "ndtr": (lambda g, x: g * (bell(x * 0.5**0.5) * 0.125**0.5),),
        "ndtri": (lambda g, out: g / (bell(out * 0.5**0.5) * 0.125**0.5),),
        "log_ndtr": (lambda g, x: g * ((2 / math.pi) ** 0.5 / special.erfcx(x * -(0.5**0.5))),),
        "expit": (lambda g, x, out: g * (out * special.expit(-x)),),
        "log_expit": (lambda g, x: g * special.expit(-x),),
        "logit": (lambda g, x: g / (x * (1 - x)),),
        "gamma": (lambda g, x, out: g * (out * special.psi(x)),),
        **dict.fromkeys(("gammaln", "loggamma"), (lambda g, x: g * special.psi(x),)),
        "gammasgn": (_flat,),
        "psi": (lambda g, x: g * special.zeta(2.0, x),),
        "gammainc": (None, lambda g, x, y: g * gamma_density(x, y)),
        "gammaincc": (None, lambda g, x, y: g * -gamma_density(x, y)),
        "betaln": (lambda g, x, y: g * beta_slope(x, y), lambda g, x, y: g * beta_slope(y, x)),
        "beta": (
            lambda g, x, y, out: g * (out * beta_slope(x, y)),
            lambda g, x, y, out: g * (out * beta_slope(y, x)),
        ),
        "xlogy": (lambda g, y: g * np.log(y), lambda g, x, y: g * (x / np.where(x == 0, 1, y))),
        "xlog1py": (lambda g, y: g * np.log1p(y), lambda g, x, y: g * (x / np.where(x == 0, 1, 1 + y))),
        "entr": (lambda g, x: g * (-1 - np.log(x)),),
        "rel_entr": (lambda g, x, y: g * (np.log(x / y) + 1), lambda g, x, y: g * (-x / y)),
        "kl_div": (lambda g, x, y: g * np.log(x / y), lambda g, x, y: g * (1 - x / y)),
        "huber": (lambda g, x, y: g * np.maximum(abs(y) - x, 0), lambda g, x, y: g * np.clip(y, -x, x)),
        "expi": (lambda g, x: g * (np.exp(x) / x),),
        "exp1": (lambda g, x: g * (-np.exp(-x) / x),),
        "j0": (lambda g, x: g * -special.j1(x),),
        "j1": (lambda g, x: g * ((special.j0(x) - special.jv(2.0, x)) / 2),),
        "y0": (lambda g, x: g * -special.y1(x),),
        "y1": (lambda g, x, out: g * (special.y0(x) - out / x),),
        "i0": (lambda g, x: g * special.i1(x),),
        "i1": (lambda g, x: g * ((special.i0(x) + special.iv(2.0, x)) / 2),),
        "i0e": (lambda g, x, out: g * (special.i1e(x) - np.sign(x) * out),),
        "k0": (lambda g, x: g * -special.k1(x),),
        "k1": (lambda g, x, out: g * (-special.k0(x) - out / x),),
        "jv": by_argument(special.jv, -1, 0.5),
        "yv": by_argument(special.yv, -1, 0.5),
        "iv": by_argument(special.iv, 1, 0.5),
        "kv": by_argument(special.kv, 1, -0.5),
    }


def gradient_table(ufunc: np.ufunc) -> Table:
    """That of the ufunc's library. A name alone would also match another library's ufunc."""
    if getattr(np, ufunc.__name__, None) is ufunc:
        return NUMPY
    special = sys.modules.get("scipy.special")
    return _scipy_table(special) if getattr(special, ufunc.__name__, None) is ufunc else {}


_SAVED_AS: dict[str, int | str] = {"x": 0, "y": 1, "out": "out"}


def gradient_of(ufunc: np.ufunc) -> tuple[Callable[..., Any] | None, tuple[int | str, ...]]:
    """The `gradient` and `saves` of a ufunc's op."""
    name = ufunc.__name__
    listed = gradient_table(ufunc).get(name)
    if listed is None:
        return None, ()

    def missing() -> None:
        raise UsageError(f"{name} has no gradient for one of the inputs that need one; detach that input")

    functions = [function or missing for function in listed]
    needs = [tuple(inspect.signature(function).parameters) for function in functions]
    smooth = _SMOOTH_OUTPUT.get(name)

    def gradient(g: Any, out: Any, x: Any, y: Any = None) -> list[Any]:
        if smooth is not None:
            g = _flat(g[1 - smooth]) if g[smooth] is None else g[smooth]
        known = {"g": g, "out": out, "x": x, "y": y}
        return [partial(f, *[known[key] for key in keys]) for f, keys in zip(functions, needs, strict=True)]

    return gradient, tuple({_SAVED_AS[key] for keys in needs for key in keys if key != "g"})
