"""The ragged all-to-all has the check that ranks agree."""

import pytest

from tests.launch.jobs import run, with_mpiexec

JOB = """
import numpy as np, shardwise as sw
mesh = sw.init_mesh()
sw.all_to_all(np.zeros((2, 2 - sw.rank()), [np.float32, np.float64][sw.rank()]), [1, 1], mesh)
print("went on")
"""


@pytest.mark.slow
def test_rows_of_equal_bytes_but_another_kind_end_the_job(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    status, output = run(with_mpiexec(2, tmp_path / "job.py"), tmp_path)
    assert status != 0 and "ranks disagree" in output and "went on" not in output
    assert "rows of float32[2]" in output and "rows of float64[1]" in output
