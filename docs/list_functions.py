"""Writes functions.md from the registry. Run it after adding a function."""

import inspect
from pathlib import Path

import numpy as np
from numpy.testing.overrides import get_overridable_numpy_array_functions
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
the [fallback](numpy-differences.md#functions-without-a-rule), which gathers and warns. So does an FFT
or a factorization that needs whole axes and has no other axis to move the shards to.

Bins, coefficients, the table of `interp` and the shorter operand of `convolve` are needed whole on every
rank. If they are split and above 1 MiB, the fallback's warning and limit hold. A call that involves
strings, dates or `poly1d`, or a rare option such as `histogram`'s `bins="auto"`, takes the fallback too.
The functions given to `piecewise` and `apply_over_axes` get tensors.

## NumPy's functions

NumPy {version} lets an array take over {total} functions of `np`, `np.linalg` and `np.fft`. {covered} of
them have a rule. The table also lists the methods of ufuncs.

| family | functions |
| --- | --- |
{functions}

These have none: {missing}.

## Methods

A tensor has the methods and attributes of an ndarray, but for those that describe or hand out its memory
(`base`, `ctypes`, `data`, `flags`, `strides`, `getfield`, `setfield`, `setflags`) and those that write
files or pickles (`dump`, `dumps`, `tofile`). `x.flat[...] = v` changes `x`. `x.view(dtype)` is a tensor of
its own. `tobytes`, like `tolist`, gathers.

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
    if isinstance(key, tuple) and key[1] == "at":
        return "ufunc.at"
    if isinstance(key, tuple):
        return f"{key[0].__name__}.{key[1]}"
    if getattr(np, key.__name__, None) is key:
        return key.__name__
    return f"{key.__module__.removeprefix('numpy.').partition('._')[0]}.{key.__name__}"


def dispatchable():
    """By name, the functions of np, np.linalg and np.fft that NumPy lets another kind of array take over."""
    overridable = get_overridable_numpy_array_functions()
    # For those that take `like=`, NumPy lists a private twin of the same name.
    names = {(function.__module__, function.__name__) for function in overridable}
    return {
        f"{module.__name__}.{name}".removeprefix("numpy."): function
        for module in (np, np.linalg, np.fft)
        for name in module.__all__
        if callable(function := getattr(module, name))
        and (function in overridable or (module.__name__, name) in names)
    }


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
    missing = [name for name, function in dispatchable().items() if function not in HANDLERS]
    return TEMPLATE.format(
        version=np.__version__.rpartition(".")[0],
        total=len(dispatchable()),
        covered=len(dispatchable()) - len(missing),
        missing=", ".join(sorted(missing)),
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
