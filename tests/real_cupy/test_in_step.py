"""On two ranks, with true values: the stand-in computes, and the real CuPy gets each of its calls too.

This reaches what zeros cannot, such as masks, sorts and routed rows. Refusals and dtypes are CuPy's.
"""

import functools
import sys

import numpy as np
import pytest

import shardwise as sw
from shardwise.comm.world import world
from tests import strict_cupy
from tests.gpu.conftest import pretend  # noqa: F401
from tests.op_table.harness import all_rows
from tests.real_cupy import driver
from tests.real_cupy.rows import is_refusal, outcome, variants
from tests.strict_cupy import arrays, emulator

import cupyx.scipy.special  # isort: skip

REAL_MODULES = {path: sys.modules[path] for path in strict_cupy.MODULES if path in sys.modules}


def real_function(path):
    top, *names = path.split(".")
    return functools.reduce(getattr, names, cupyx if top == "cupyx" else driver.cupy)


def on_gpu(value):
    if type(value) in (tuple, list):
        return type(value)(map(on_gpu, value))
    return driver.cupy.asarray(value) if isinstance(value, np.ndarray) else value


def typed_as(result, real):
    if isinstance(result, tuple | list) and isinstance(real, tuple | list):
        return (
            list(map(typed_as, result, real)) if type(result) is list else tuple(map(typed_as, result, real))
        )
    return result.astype(real.dtype, copy=False) if isinstance(real, driver.cupy.ndarray) else result


def compute_on_both(path, model, arguments, options):
    waits, real = driver.count("host_waits"), None
    # CuPy imports parts of itself late.
    sys.modules.update(REAL_MODULES)
    try:
        real = real_function(path)(*on_gpu(arguments), **{key: on_gpu(x) for key, x in options.items()})
    except (ValueError, IndexError):
        # It has read one of its own zeros, or else refuses the call.
        if driver.count("host_waits") == waits:
            raise
    finally:
        sys.modules.update(strict_cupy.MODULES)
    return typed_as(model(*arguments, **options), real)


class BothModules(emulator.RawModule):
    def __init__(self, **given):
        super().__init__(**given)
        self.real = driver.cupy.RawModule(**given)

    def get_function(self, name):
        self.real.get_function(name)
        return super().get_function(name)


@pytest.fixture(scope="module", autouse=True)
def only_what_cupy_has():
    with pytest.MonkeyPatch.context() as patch:
        for path in strict_cupy.MODELS:
            for name in set(vars(strict_cupy.MODULES[path])) - set(dir(real_function(path))):
                patch.delattr(strict_cupy.MODULES[path], name)
        patch.setattr(arrays, "compute", compute_on_both)
        patch.setattr(strict_cupy.MODULES["cupy"], "RawModule", BothModules)
        yield


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", all_rows())
def test_row_with_split_arguments(name, mesh, pretend):  # noqa: F811
    gpu, ran = pretend(), 0
    for dtype, arguments in variants(name):
        # A row that reads no values has run to its end in every dtype in test_alone.py.
        reads_values = any(world().comm.allgather(set(gpu.waits) - {"synchronize"}))
        if ran and not reads_values and dtype != sw.bfloat16:
            continue
        try:
            expected = outcome(name, arguments, mesh, "cpu")
        except Exception:
            continue
        ran += 1
        try:
            assert outcome(name, arguments, mesh, "cuda", split=True) == expected
        except Exception as error:
            if not is_refusal(name, dtype, error):
                error.add_note(f"in {dtype}")
                raise
    assert ran
