import itertools
import subprocess
import sys

import numpy as np
import pytest

import shardwise as sw
from tests.support import sample

X = sample((5, 3))
_names = (f"checked_{number}" for number in itertools.count())


def op(signature, kernel, **options):
    return sw.define_op(next(_names), signature, **options)(kernel)


@pytest.mark.parametrize(
    ("signature", "kernel", "options", "complaint"),
    [
        ("ij->ij", lambda x: x - x.sum(1, keepdims=True), {}, "axis 'j' is split"),
        ("ij->i", lambda x: x.mean(1), {}, "axis 'j' is split"),
        ("ij->ij", lambda x: x + 1, {"linear": ((0,),)}, r"inputs \(0,\) stay partial"),
        ("ij->ij", np.abs, {"linear": ((0,),)}, "out of `linear`"),
        ("ij->i", lambda x: x.max(1, initial=-np.inf), {}, "output 0 is"),
        ("ij->i", lambda x: x.max(1), {"reduction": "max"}, "kernel raises ValueError"),
        ("ij->ij", lambda x: x.T, {}, r"returns float64\[3, 5\]"),
        ("ij->ij", lambda x: x > 0, {}, "returns bool"),
        ("ij->ij", lambda x: np.exp(x, out=x), {}, "read-only"),
        ("ij->ij", lambda x: 1e-12 * x.cumsum(0), {}, "axis 'i' is split"),
    ],
)
def test_an_unsound_rule_is_named(signature, kernel, options, complaint):
    with pytest.raises(sw.ShardwiseError, match=complaint):
        sw.check_op(op(signature, kernel, **options), X)


def test_a_sound_rule_passes_and_is_told_what_it_misses():
    tight = sw.check_op(op("ij->ij", lambda x: x.cumsum(1), whole="j", linear=((0,),)), X)
    assert tight.cases == 9 and tight.missed == ()
    loose = sw.check_op(op("ij->ij", lambda x: 2 * x, whole="j"), X)
    assert loose.missed == ("it is linear in inputs (0,)", "axis -1 need not stay whole")


@pytest.mark.parametrize(
    ("name", "arrays", "attrs"),
    [
        ("matmul", (X, X), {"trans_y": True}),
        ("multiply", (X, 2.0), {}),
        ("divmod", (X, X[0]), {}),
        ("add_n", (X, X, X), {}),
        ("max", (X,), {"axis": (0,)}),
        ("astype", (X.astype("f4"),), {"dtype": np.dtype("f8")}),
        ("argmax", (X, X.max(0, keepdims=True)), {"axis": 0, "keepdims": False}),
        ("fused_linear_param_grad_add", (X, X, X[:3], X[0]), {"multi_precision": False, "has_bias": True}),
    ],
)
def test_built_in_rules_are_sound(name, arrays, attrs):
    assert sw.check_op(name, *arrays, **attrs).cases >= 9


def test_bad_calls():
    with pytest.raises(TypeError, match="define_op"):
        sw.check_op(np.exp, X)
    with pytest.raises(ValueError, match="example arrays"):
        sw.check_op("exp")


def test_it_needs_no_mpi():
    program = (
        "import sys, shardwise as sw; sw.check_op('exp', [1.0, 2.0]); assert 'mpi4py.MPI' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
