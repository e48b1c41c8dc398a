"""Starting whole jobs from a test."""

import subprocess
import sys
import time
from pathlib import Path

from shardwise.launch.mpiexec import find_mpiexec

FAULTY_JOB = Path(__file__).parents[1] / "comm" / "faulty_job.py"
SHARDWISE = [sys.executable, "-m", "shardwise"]

# Only a hang takes this long.
PATIENCE_SECONDS = 180


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def start(words, cwd=None, **variables):
    return subprocess.Popen(
        list(map(str, words)),
        cwd=cwd,
        env={**find_mpiexec().environment(), **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def finish(process):
    """The exit status and all output."""
    try:
        output, _ = process.communicate(timeout=PATIENCE_SECONDS)
    finally:
        process.terminate()
    return process.returncode, output


def run(words, cwd=None, **variables):
    return finish(start(words, cwd, **variables))


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def with_mpiexec(ranks, *arguments):
    return find_mpiexec().command(ranks, [sys.executable, *arguments])


def with_shardwise(ranks, *arguments):
    return [*SHARDWISE, "run", "-n", ranks, *arguments]
