"""Faults are reported as ever while several transfers are in flight."""

import re
from pathlib import Path

import pytest

from tests.launch.jobs import run, with_shardwise
from tests.support import slow

JOB = Path(__file__).with_name("overlapping_job.py")
(SECOND,) = [n for n, line in enumerate(JOB.read_text().splitlines(), 1) if "# the second" in line]
WAITS = rf"rank 0 +overlapping_job.py:{SECOND} +rank 1 +all_gather of float64\[6\](?!.*thread)"


def outcome(case):
    status, output = run(with_shardwise(2, JOB, case), PYTHONPATH=str(JOB.parents[2]))
    assert case in ("is_killed", "exits", "raises") or "in flight: 3" in output, output
    return status, output


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("disagrees", ["ranks disagree on a transfer", WAITS, r"rank 1 .* all_gather of float64\[8\]"]),
        slow("raises", ["rank 1 failed", "MemoryError: no room", "It arose in act"]),
        slow("all_raise", ["ranks 0, 1 failed", "MemoryError: no room"]),
        slow("exits", [r"rank 1 called sys.exit\(3\)"]),
        slow("leaves_the_step_alone", ["rank 1 finished early", WAITS]),
        slow("is_killed", [r"(?s)rank 1 .*(SIGKILL|signal 9)"]),
        slow(
            "is_busy", [rf"waited 0.4 s for rank 1 at overlapping_job.py:{SECOND}", "timeout: rank 0", WAITS]
        ),
        slow("is_interrupted", ["rank 0 got Ctrl-C"]),
        slow("uses_two_threads", ["two threads of rank 0 make transfers at once"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_ends_the_job_and_is_named(case, expected):
    status, output = outcome(case)
    assert status != 0, output
    assert [pattern for pattern in expected if not re.search(pattern, output)] == [], output


@pytest.mark.slow
def test_an_application_gets_the_error_in_its_own_thread():
    status, output = outcome("embedded")
    assert status == 0, output
    assert output.count("caught: ranks disagree") == output.count("caught: no transfer is possible") == 2, (
        output
    )
