"""The timeout for calls that wait for other ranks while they hold the GIL, where no thread could step in."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.comm.settings import settings

# Its input closes when the rank dies.
_WATCHDOG = """
import os, select, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
pid, warn_after, timeout, warning, verdict = sys.argv[1:]
warn_after, timeout = (min(float(seconds), 1e9) for seconds in (warn_after, timeout))
def wait(seconds, text):
    if select.select([0], [], [], seconds)[0]:
        sys.exit()
    os.write(2, f"shardwise: {text}\\n".encode())
if warn_after < timeout:
    wait(warn_after, warning)
    timeout -= warn_after
wait(timeout, verdict)
if int(pid):
    os.kill(int(pid), signal.SIGKILL)
"""


@contextmanager
def watched(rank: int, awaited: str, advice: str, *, kills: bool = True) -> Iterator[None]:
    """A small process beside the block warns when it lasts long, and kills this rank at the timeout."""
    warn_after, timeout = settings.warn_after, settings.timeout
    warning = f"rank {rank} has waited {warn_after:g} s for {awaited}; it gives up after {timeout:g} s"
    verdict = f"timeout: rank {rank} waited {timeout:g} s for {awaited}; {advice}"
    arguments = map(str, (os.getpid() if kills else 0, warn_after, timeout, warning, verdict))
    command = [sys.executable, "-I", "-S", "-c", _WATCHDOG, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()
