from pathlib import Path

import pytest

from tests.launch.jobs import run, with_shardwise


@pytest.mark.slow
def test_scikit_learn_scipy_and_xarray_gather_nothing():
    pytest.importorskip("sklearn", "1.7")
    pytest.importorskip("xarray")
    job = with_shardwise(2, Path(__file__).with_name("libraries_job.py"))
    status, output = run(job, SCIPY_ARRAY_API="1")
    assert status == 0 and "calls agree" in output, output
