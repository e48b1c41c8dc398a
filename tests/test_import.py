"""What `import shardwise` and planning must not need. Each check takes a fresh interpreter."""

import os
import subprocess
import sys


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)


def test_importing_and_planning_load_no_mpi_and_no_heavy_library():
    result = run_python("""
import sys, numpy as np, shardwise as sw
from shardwise.comm.plan import Transfer, plan_transfer
mesh = sw.ProcessMesh(np.arange(4096).reshape(64, 64))
x = sw.TensorSpec((8192, 8192), sw.DistAttr(mesh, [0, 1]))
info = sw.rules.get_rule("matmul").infer_forward([x, x])
assert any(plan_transfer(Transfer(x, attr), 7) for attr in info.inputs)
print(sorted({"mpi4py", "cupy", "numba", "scipy"} & set(sys.modules)))
""")
    assert result.stdout == "[]\n", result.stderr


def test_without_an_mpi_library_the_error_says_how_to_get_one(tmp_path):
    result = run_python("import shardwise as sw; sw.init_mesh()", MPI4PY_LIBMPI=str(tmp_path / "libmpi.so"))
    assert result.returncode != 0
    assert "pip install" in result.stderr.splitlines()[-1]
