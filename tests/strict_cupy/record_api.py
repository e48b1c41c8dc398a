"""Rewrite api.txt: the functions and keywords that CuPy 13 and 14 both have. It needs no GPU.

python tests/strict_cupy/record_api.py PYTHON_WITH_CUPY_13 PYTHON_WITH_CUPY_14
"""

import importlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

MODULES = {
    "cupy": "numpy",
    "cupy.linalg": "numpy.linalg",
    "cupy.fft": "numpy.fft",
    "cupy.lib.stride_tricks": "numpy.lib.stride_tricks",
    "cupyx.scipy.special": "scipy.special",
}


def parameters(function):
    try:
        text = "(" + ", ".join(
            str(p).partition("=")[0] for p in inspect.signature(function).parameters.values()
        )
    except (TypeError, ValueError):
        # Cython puts the signature on the docstring's first line.
        text = re.sub(r"=[^,]*", "", (function.__doc__ or "").partition("\n")[0].partition(")")[0])
    names = (
        re.findall(r"(\*{0,2}\w+)(?::[^,]*)?\s*(?:,|$)", text.partition("(")[2])
        if "(" in text
        else ["*", "**"]
    )
    return [
        name.rstrip("abcdefghijklmnopqrstuvwxyz_") if "*" in name else name
        for name in names
        if name != "self"
    ]


def installed_api():
    import cupy
    import numpy

    found = {}
    owners = [(name, *map(importlib.import_module, (name, model))) for name, model in MODULES.items()]
    for prefix, owner, model in [*owners, ("cupy.ndarray", cupy.ndarray, numpy.ndarray)]:
        for name in dir(owner):
            if name.startswith("_") or not hasattr(model, name):
                continue
            value = getattr(owner, name)
            if isinstance(value, cupy.ufunc):
                found[f"{prefix}.{name}"] = ["ufunc", *value.types]
            elif isinstance(value, type | float) or value is getattr(model, name):
                found[f"{prefix}.{name}"] = ["same"]
            elif callable(value):
                found[f"{prefix}.{name}"] = ["function", *parameters(value)]
    return found


def common(old, new):
    """A ufunc keeps the loops of the newer CuPy, which has bfloat16."""
    if new[0] == "ufunc" or "**" in old:
        return new
    return [word for word in old if word in new or "**" in new]


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.path.pop(0)
        print(json.dumps(installed_api()))
    else:
        old, new = (json.loads(subprocess.check_output([python, __file__])) for python in sys.argv[1:])
        lines = (" ".join([name, *common(old[name], new[name])]) for name in sorted(old.keys() & new.keys()))
        Path(__file__).with_name("api.txt").write_text("\n".join(lines) + "\n")
