"""The plugin, as a user's own suite meets it."""

import json
import os
import re
import sys
from xml.etree import ElementTree

import pytest

from tests.launch.jobs import eventually, finish, is_running, run, start, with_mpiexec

PYTEST = [sys.executable, "-m", "pytest"]

SUITE = """
import os, time
import numpy as np, pytest, shardwise as sw

def gather(mesh):
    return sw.shard_tensor(np.arange(5.0), mesh, [sw.Shard(0)]).numpy()

def test_plain():
    assert sw.world_size() == 1

@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ["a", "b"])
def test_shares_a_folder(mesh, tmp_path, name):
    (tmp_path / f"{name}{sw.rank()}").touch()
    gather(mesh)
    assert len(os.listdir(tmp_path)) == sw.world_size()

@pytest.mark.ranks(2)
class TestOutcomes:
    def test_fails_everywhere(self):
        print("said by", sw.rank())
        assert 1 == 2

    def test_fails_on_one_rank(self, mesh):
        if sw.rank() == 1:
            raise KeyError("only here")
        gather(mesh)

    def test_crashes(self):
        if sw.rank() == 1:
            os._exit(7)

    @pytest.mark.ranks(2, timeout=1)
    def test_hangs(self):
        time.sleep(600 * sw.rank())

    def test_skips(self):
        pytest.skip("not today")

    @pytest.mark.xfail(strict=True)
    def test_is_expected_to_fail(self):
        assert 1 == 2

    def test_still_runs(self, mesh):
        if sw.rank() == 1:
            covered_by_rank_1 = True
        assert gather(mesh).sum() == 10
"""


@pytest.fixture(autouse=True)
def suite(tmp_path, monkeypatch):
    (tmp_path / "test_user.py").write_text(SUITE)
    monkeypatch.chdir(tmp_path)


def outcomes(path):
    """By test: None if it passed, else the element that says why not."""
    return {case.get("name"): next(iter(case), None) for case in ElementTree.parse(path).iter("testcase")}


@pytest.mark.slow
def test_each_test_is_reported_and_the_rest_run_after_a_fault():
    status, output = run([*PYTEST, "--junitxml=report.xml", "-W", "error"])
    assert status == 1
    assert "4 failed, 6 passed, 1 skipped, 1 xfailed" in output
    assert "said by 1" in output
    found = outcomes("report.xml")
    assert found["test_still_runs[ranks2]"] is None
    assert found["test_fails_everywhere[ranks2]"].get("message") == "ranks 0, 1: assert 1 == 2"
    assert found["test_fails_on_one_rank[ranks2]"].get("message") == "rank 1: KeyError: 'only here'"
    assert 'raise KeyError("only here")' in found["test_fails_on_one_rank[ranks2]"].text
    assert "the job ended" in found["test_crashes[ranks2]"].text
    assert re.search(
        r"rank 1 did not finish within 1 s.*in test_hangs", found["test_hangs[ranks2]"].text, re.S
    )


@pytest.mark.slow
def test_selection_stopping_and_coverage(tmp_path):
    pytest.importorskip("pytest_cov")
    chosen = [
        f"test_user.py::TestOutcomes::test_{name}" for name in ("still_runs", "hangs", "fails_everywhere")
    ]
    options = ["-x", "-k", "not hangs", "--cov=.", "--cov-report=json"]
    _, output = run([*PYTEST, *options, *chosen, "test_user.py::TestOutcomes::test_skips"])
    assert "1 failed, 1 passed, 1 deselected" in output
    _, output = run([*PYTEST, *options, chosen[0]])
    executed = json.loads((tmp_path / "coverage.json").read_text())["files"]["test_user.py"]["executed_lines"]
    assert any("covered_by_rank_1" in SUITE.splitlines()[number - 1] for number in executed)


@pytest.mark.slow
def test_busy_ranks_end_when_pytest_is_killed(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import os, time, pytest\n"
        "@pytest.mark.ranks(2)\n"
        "def test_it(): open(f'{os.getpid()}.pid', 'w').close(); time.sleep(240)\n"
    )
    process = start(PYTEST)
    eventually(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
    process.kill()
    finish(process)
    eventually(lambda: not any(is_running(path.stem) for path in tmp_path.glob("*.pid")))


def test_under_mpiexec_one_rank_reports():
    status, output = run(
        with_mpiexec(2, "-m", "pytest", "-k", "shares or plain or where", "--junitxml=r.xml", "--color=no")
    )
    assert status == 1, output
    assert output.count("1 failed, 2 passed") == 1
    assert len(outcomes("r.xml")) == 3


@pytest.mark.slow
def test_under_mpiexec_a_failure_on_one_rank_does_not_hang():
    status, output = run(with_mpiexec(2, "-m", "pytest", "-k", "one_rank"))
    assert status != 0
    assert "rank 1 failed test_user.py::TestOutcomes::test_fails_on_one_rank" in output
    assert "KeyError: 'only here'" in output


@pytest.mark.slow
def test_it_is_inert_without_the_marker(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import sys, pytest\n"
        "@pytest.fixture\n"
        "def mesh(): return 'mine'\n"
        "def test_it(mesh): assert mesh == 'mine' and 'mpi4py.MPI' not in sys.modules\n"
    )
    status, output = run([*PYTEST, "-v"])
    assert status == 0
    assert "test_user.py::test_it PASSED" in output


def test_a_job_that_cannot_start_fails_its_tests():
    _, output = run([*PYTEST, "-k", "shares"], SHARDWISE_MPIEXEC=os.devnull)
    assert "2 failed, 2 passed" in output
    assert "is not a program" in output
