"""Running a job so that it names a rank that is killed, stops when told to, and leaves nothing behind."""

from __future__ import annotations

import ctypes
import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from shardwise.comm.environment import JOB_VARIABLE, is_scheduled

# After a signal, ranks have this long to act on it.
_STOP_SECONDS = 5.0
# A scheduler warns with SIGTERM, and kills the job itself when the time that it allows for saving is up.
_SCHEDULED_STOP_SECONDS = 600.0
_ABORT_SECONDS = 4.0
_PR_SET_PDEATHSIG = 1

# Only Open MPI names a rank that is killed, so elsewhere a shell stays behind each rank to do it. The shell
# then dies too, because mpiexec ends a job on a signal, but not on every exit status.
_RANK_SCRIPT = """\
rank=${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}}
{redirect}
[ -z "$OMPI_COMM_WORLD_RANK" ] || exec {program}
trap 'stopping=1' HUP INT TERM USR1 USR2
{program}
status=$?
case $stopping:$status in :129|:13[1-9]|:14[0-3])
    echo "shardwise: rank $rank on $(uname -n) was killed by SIG$(kill -l $status)" >&2
    kill -KILL $$
esac
exit $status
"""


def rank_command(
    program: Sequence[str], output_dir: Path | None = None, rank0_stdout: bool = False
) -> list[str]:
    """`program` as mpiexec should start it. As one word, none of its arguments can be taken for mpiexec's."""
    folder = shlex.quote(str(output_dir))
    redirect = f"mkdir -p {folder} && exec >{folder}/rank$rank.log 2>&1" if output_dir else ""
    if rank0_stdout:
        redirect = '[ "$rank" = 0 ] || exec >/dev/null'
    return ["/bin/sh", "-c", _RANK_SCRIPT.format(redirect=redirect, program=shlex.join(program))]


def supervise(command: Sequence[str], environment: Mapping[str, str], timeout: float = math.inf) -> int:
    """Run mpiexec to its end, and return the job's exit status."""
    received = _caught_signals()
    deadline = time.monotonic() + timeout
    with tempfile.NamedTemporaryFile(prefix="shardwise-job-") as notice:
        variables = {**environment, JOB_VARIABLE: notice.name}
        process = subprocess.Popen(command, env=variables, preexec_fn=die_with_parent)
        aborted = b""
        while process.poll() is None and not received and time.monotonic() < deadline:
            time.sleep(0.02)
            # After an abort, mpiexec waits for ever for a host that it cannot reach.
            if not aborted and (aborted := notice.read()):
                deadline = time.monotonic() + _ABORT_SECONDS
    if received:
        print(f"shardwise: got {signal.Signals(received[0]).name}, so the job is stopped", file=sys.stderr)
    elif process.poll() is None:
        print("shardwise: mpiexec does not end, so it is stopped; is a host out of reach?", file=sys.stderr)
    ended = process.poll()
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        is_warning = received[:1] == [signal.SIGTERM] and is_scheduled()
        process.wait(1 if aborted else _SCHEDULED_STOP_SECONDS if is_warning else _STOP_SECONDS)
    process.kill()
    process.wait()
    if ended != 0:
        _kill_survivors(notice.name)
    # mpiexec itself may answer a signal with status 0.
    if received or aborted:
        return 128 + received[0] if received else int(aborted.split()[0])
    return 1 if ended is None else ended if ended >= 0 else 128 - ended


def _caught_signals() -> list[int]:
    """A list to which the signals that should stop the job are added as they come."""
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hangup is meant to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: received.append(number))
    return received


def die_with_parent() -> None:
    """For `preexec_fn`: a launcher that is killed cannot end its job itself."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _kill_survivors(job: str) -> None:
    """On this host, the processes that carry the job's mark in their environment."""
    mark = f"{JOB_VARIABLE}={job}".encode()
    deadline = time.monotonic() + _STOP_SECONDS
    found = True
    while found and time.monotonic() < deadline:
        found = False
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if mark in (path / "environ").read_bytes():
                    os.kill(int(path.name), signal.SIGKILL)
                    found = True
        time.sleep(0.02 * found)
