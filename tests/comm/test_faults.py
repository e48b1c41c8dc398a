"""Each fault ends a real job, nonzero, with a message that names the rank and the cause."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.launch.jobs import FAULTY_JOB, finish, is_running, run, start, with_mpiexec, with_shardwise
from tests.support import slow

either_launcher = pytest.mark.parametrize("launcher", [with_mpiexec, with_shardwise])


def failure(case, ranks=2, launcher=with_mpiexec):
    status, output = run(launcher(ranks, FAULTY_JOB, case))
    assert status != 0, output
    return output


def line_of(text):
    """Where the table says that a rank is, if it is at the one line that holds `text`."""
    (number,) = [n for n, line in enumerate(FAULTY_JOB.read_text().splitlines(), 1) if text in line]
    return f"faulty_job.py:{number}"


@pytest.mark.parametrize(
    ("case", "launcher", "cause"),
    [
        ("raises", with_mpiexec, "ValueError: bad batch"),
        slow("raises_while_others_compute", with_shardwise, "ValueError: bad batch"),
        slow("raises_before_mpi_starts", with_mpiexec, "FileNotFoundError: data.npy"),
    ],
)
def test_one_rank_raises(case, launcher, cause):
    output = failure(case, launcher=launcher)
    assert "shardwise: rank 1 failed" in output
    assert f"in {case}" in output
    assert cause in output


@pytest.mark.slow
@either_launcher
def test_one_rank_exits(launcher):
    status, output = run(launcher(2, FAULTY_JOB, "exits"))
    assert status == 3
    assert "rank 1 called sys.exit(3) at faulty_job.py" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "launcher"),
    [
        ("returns_early", with_shardwise),
        ("raises_system_exit", with_mpiexec),
        ("finalizes_early", with_mpiexec),
    ],
)
def test_one_rank_leaves_early(case, launcher):
    output = failure(case, launcher=launcher)
    assert "rank 1 finished early" in output
    assert re.search(r"rank 0 +faulty_job.py:\d+ +rank 1 +all_gather", output)


@pytest.mark.slow
def test_slow_ranks_and_a_caught_exit_are_no_fault():
    assert run(with_mpiexec(2, FAULTY_JOB, "finishes_last")) == (0, "report written\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("all_raise", "ValueError: the same everywhere"),
        ("all_raise_before_mpi_starts", "ValueError: the same everywhere"),
        ("all_exit_with_a_message", "no such file: corpus.txt"),
    ],
)
def test_the_same_error_everywhere_is_printed_once(case, message):
    assert failure(case, ranks=3).count(message) == 1


def test_one_rank_reduces_while_others_gather():
    output = failure("reduces_and_gathers", ranks=3)
    assert output.count("ranks disagree on a transfer") == 1
    assert re.search(
        rf"ranks 0, 2 +{line_of('np.ones(length, dtype)')} .* all_gather of float64\[6\]", output
    )
    assert re.search(rf"rank 1 +{line_of('# reduces')} .* all_reduce of float64\[6\]", output)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases",
    [
        {"shape": ("[6]", "[8]"), "dtype": ("float32", "int32"), "layout": ("Shard(0)", "Shard(1)")},
        {"reduction": ("Partial()", "max"), "mesh": ("[0, 1]", "[1, 0]"), "line": ("faulty_job.py",) * 2},
    ],
    ids=", ".join,
)
def test_every_kind_of_disagreement_is_caught_on_both_sides(cases, tmp_path):
    status, output = run(with_mpiexec(6, FAULTY_JOB, "disagrees", *cases), tmp_path)
    assert status == 0, output
    for case, asked in cases.items():
        for rank in range(2):
            finding, _, *rows = (tmp_path / f"{case}.{rank}").read_text().splitlines()
            assert "ranks disagree" in finding
            assert [expected in row for expected, row in zip(asked, rows, strict=True)] == [True, True]


@pytest.mark.slow
def test_ranks_stuck_on_different_groups():
    output = failure("waits_in_a_ring", ranks=3)
    assert "deadlock" in output
    for rank in range(3):
        assert re.search(rf"rank {rank} +faulty_job.py:\d+ +rank {(rank + 1) % 3} +all_gather", output)


@pytest.mark.slow
def test_waiting_for_a_busy_rank_warns_and_then_times_out():
    output = failure("is_busy")
    assert re.search(r"rank 0 has waited 0.4 s for rank 1 at faulty_job.py:\d+, in all_gather", output)
    assert "timeout: rank 0 waited 1 s for rank 1" in output
    assert re.search(r"rank 1 .* no answer", output)


def test_a_killed_rank_is_named():
    assert re.search(
        r"rank 1 .*SIGKILL|rank 1 .*signal 9", failure("is_killed", launcher=with_shardwise), re.S
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("launcher", "victim", "number"),
    [
        (with_shardwise, "launcher", signal.SIGINT),
        (with_shardwise, "launcher", signal.SIGTERM),
        (with_shardwise, "rank", signal.SIGKILL),
        (with_mpiexec, "launcher", signal.SIGINT),
        (with_mpiexec, "launcher", signal.SIGTERM),
        (with_mpiexec, "rank", signal.SIGKILL),
    ],
)
def test_a_signal_ends_the_job_and_leaves_nothing(launcher, victim, number):
    process = start(launcher(2, FAULTY_JOB, "keeps_running"))
    pids = [int(process.stdout.readline().removeprefix("running")) for _ in range(2)]
    files = {
        name for pid in pids for name in re.findall(r"/dev/shm/\S+", Path(f"/proc/{pid}/maps").read_text())
    }
    os.kill(pids[1] if victim == "rank" else process.pid, number)
    status, output = finish(process)
    assert status != 0, output
    if launcher is with_shardwise:
        assert [pid for pid in pids if is_running(pid)] == []
        assert [name for name in files if os.path.exists(name)] == []


def test_the_wrong_mpiexec_is_named():
    # What another MPI's launcher leaves in the environment.
    foreign = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}
    status, output = run([sys.executable, FAULTY_JOB, "gather"], **foreign)
    assert status != 0
    assert "4 separate jobs of one rank" in output


@pytest.mark.slow
def test_an_application_keeps_its_messages_and_its_own_error_handling():
    status, output = run(with_mpiexec(3, FAULTY_JOB, "embedded"))
    assert status == 0, output
    assert output.count("caught: ranks disagree") == 2
    assert output.count("caught: no transfer is possible") == 2
