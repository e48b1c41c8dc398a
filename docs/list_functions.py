"""Writes functions.md from the registry. Run it after adding a function."""

import inspect
from pathlib import Path

import numpy as np
from scipy import special

import shardwise as sw
from shardwise.ops.elementwise.gradients import gradient_table
from shardwise.ops.elementwise.ufuncs import ufunc_op
from shardwise.runtime.registry import HANDLERS

PAGE = Path(__file__).with_name("functions.md")

TEMPLATE = """\
# Supported functions

<!-- Written by docs/list_functions.py. -->

These have a rule, whether they are called as functions, methods or operators. Any other NumPy function takes
the [fallback](numpy-differences.md#functions-without-a-rule), which gathers and warns. So does a sort, an FFT
or a factorization that needs whole axes and has no other axis to move the shards to.

## NumPy's functions

| family | functions |
| --- | --- |
{functions}

## Ufuncs

Every elementwise ufunc of any library works, with `out=`, `where=`, `dtype=`, `casting=` and `.outer`.

| | |
| --- | --- |
| NumPy's, with a gradient | {smooth} |
| NumPy's, with integer or bool results | {discrete} |
| `scipy.special`'s that have a gradient | {scipy} |

The Bessel and incomplete gamma functions have no gradient by their order or parameter.

## shardwise's own

| function | |
| --- | --- |
{own}
"""


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def numpy_name(key):
    if isinstance(key, tuple):
        return f"{key[0].__name__}.{key[1]}"
    if getattr(np, key.__name__, None) is key:
        return key.__name__
    return f"{key.__module__.split('.')[1]}.{key.__name__}"


def page():
    families, ufuncs = {}, []
    for key, handler in HANDLERS.items():
        if isinstance(key, np.ufunc) and key.signature is None:
            ufuncs += [key] if getattr(np, key.__name__, None) is key else []
        else:
            module = getattr(handler, "func", handler).__module__
            families.setdefault(module.split(".")[2], []).append(numpy_name(key))
    public = {name: getattr(sw, name) for name in sw.__all__}
    own = {
        name: f
        for name, f in public.items()
        if inspect.isfunction(f) and (".ops." in f.__module__ or f is sw.reshard)
    }
    return TEMPLATE.format(
        functions="\n".join(f"| {family} | {listed(names)} |" for family, names in sorted(families.items())),
        smooth=listed(ufunc.__name__ for ufunc in ufuncs if ufunc_op(ufunc).gradient),
        discrete=listed(ufunc.__name__ for ufunc in ufuncs if not ufunc_op(ufunc).gradient),
        scipy=listed(gradient_table(special.erf)),
        own="\n".join(f"| `sw.{name}` | {summary(f)} |" for name, f in sorted(own.items())),
    )


def summary(function):
    return (inspect.getdoc(function) or "").partition("\n")[0].replace("|", r"\|")


if __name__ == "__main__":
    PAGE.write_text(page())
