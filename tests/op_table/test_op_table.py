"""Runs the rows; see harness.py for how to write one."""

import subprocess
import sys
from pathlib import Path

import pytest

import shardwise as sw
from shardwise.runtime.interpreter import Interpreter
from tests.op_table.harness import Row, all_rows, check_row, real

# In a fresh process, where no test has declared ops of its own.
LIST_OPS = """
import shardwise as sw
from shardwise.runtime.op import OPS
for name in [*sw.__all__, "random", "nn", "compile", "save"]:
    getattr(sw, name)
print(*OPS)
"""

# tests/gpu runs the table on a device, where every row moves its arguments with this op.
NEEDS_A_DEVICE = {"to"}

reached, finished = set(), set()


@pytest.fixture(autouse=True)
def note_ops(monkeypatch):
    def noting(self, call, *arguments, run=Interpreter.run):
        reached.add(call.op.name)
        return run(self, call, *arguments)

    monkeypatch.setattr(Interpreter, "run", noting)


@pytest.mark.ranks(4)
def test_rows():
    """A sample; the next test has them all."""
    for row in list(all_rows().values())[::3]:
        check_row(row, limit=2)


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", all_rows())
def test_row_in_every_layout(name, pytestconfig):
    finished.add(name)
    check_row(all_rows()[name], limit=3 if pytestconfig.getoption("--zero-thresholds") else None)


@pytest.mark.ranks(1, 6)
@pytest.mark.parametrize("name", all_rows())
def test_row_on_other_worlds(name):
    mesh = sw.init_mesh((2, 3)) if sw.world_size() == 6 else sw.init_mesh()
    check_row(all_rows()[name], [mesh], limit=2)


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_every_op_has_a_row():
    for name, row in all_rows().items():
        if name not in finished:
            check_row(row)
    if sw.rank() == 0:
        root = Path(sw.__file__).parent.parent
        listed = subprocess.check_output([sys.executable, "-c", LIST_OPS], cwd=root, text=True).split()
        assert "matmul" in listed
        assert not sorted(set(listed) - reached - NEEDS_A_DEVICE), (
            "no row in tests/op_table reaches these ops"
        )


def _per_rank_noise(x):
    y = x.copy()
    with y.edit_local() as block:
        block += 1e-14 * sw.rank()
    return y


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (Row("value", lambda x: x + 1e-6, real(5), reference=lambda x: x), "but NumPy gives"),
        (Row("dtype", lambda x: x.astype("f4"), real(5), reference=lambda x: x), "NumPy gives float64"),
        (Row("gradient", lambda x: x * x.detach(), real(5), reference=lambda x: x * x), "gradient 0"),
        (Row("write", lambda x: x.__iadd__(1), real(5), gradient=False), "argument 0"),
        (
            Row("replicas", _per_rank_noise, real(5), reference=lambda x: x, gradient=False, partial=False),
            "replicas differ",
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_harness_catches(row, complaint, mesh):
    with pytest.raises(AssertionError, match=complaint):
        check_row(row, [mesh])
