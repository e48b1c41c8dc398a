"""Plain pytest's side of multi-rank tests: it starts a job, and tells its ranks which test to run."""

from __future__ import annotations

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import pytest

from shardwise.comm.diagnosis import name_ranks
from shardwise.errors import CommError
from shardwise.launch.job import die_with_parent
from shardwise.launch.mpiexec import find_mpiexec
from shardwise.launch.pytest_ranks import ORDER_VARIABLE
from shardwise.launch.pytest_reports import GRACE_SECONDS, Packed, merge, publish, raised, size_of, timeout_of

_START_SECONDS = 300.0
_STOP_SECONDS = 60.0


class Controller:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.job: Job | None = None
        self.cannot_start: dict[int, str] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        size = size_of(item) or 1
        if size == 1:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        # Fixtures that the last in-process test kept for this one belong to the ranks now.
        pytest.CallInfo.from_call(lambda: item.session._setupstate.teardown_exact(None), "teardown")
        following = nextitem if nextitem is not None and size_of(nextitem) == size else None
        if self.job is None and size not in self.cannot_start:
            try:
                self.job = Job(self.config, size, [i for i in item.session.items if size_of(i) == size])
            except CommError as error:
                self.cannot_start[size] = str(error)
        by_rank, trouble = self.job.run(item, following) if self.job else ({}, self.cannot_start[size])
        if trouble or following is None:
            self.stop()
        publish(item, merge(item, by_rank, trouble))
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        """Innermost, so that the ranks have saved their coverage before pytest-cov combines it."""
        try:
            return (yield)
        finally:
            self.stop()

    def stop(self) -> None:
        job, self.job = self.job, None
        if job is not None:
            job.close()


class Job:
    """Ranks that have collected the tests and wait, each on its own socket, to be told one."""

    def __init__(self, config: pytest.Config, size: int, items: list[pytest.Item]) -> None:
        mpiexec = find_mpiexec()
        self.size = size
        self.busy = True
        self.links: dict[Connection, int] = {}
        # Not under pytest's own temporary folder, because a socket's path is limited to about 100 bytes.
        self.scratch = tempfile.TemporaryDirectory(prefix="shardwise-")
        self.folder = Path(self.scratch.name)
        order = {
            "files": sorted({str(item.path) for item in items}),
            "temporary": str(config._tmp_path_factory.mktemp(f"ranks{size}-")),  # type: ignore[attr-defined]
            "path": sys.path,
        }
        (self.folder / "order.json").write_text(json.dumps(order))
        program = [
            sys.executable,
            *_coverage_prefix(),
            "-m",
            "pytest",
            *map(str, config.invocation_params.args),
        ]
        with socket.socket(socket.AF_UNIX) as listener, (self.folder / "output").open("wb") as output:
            listener.bind(str(self.folder / "socket"))
            listener.listen(size)
            self.process = subprocess.Popen(
                mpiexec.command(size, program),
                cwd=config.invocation_params.dir,
                env={**mpiexec.environment(), ORDER_VARIABLE: str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=die_with_parent,
            )
            try:
                self._greet(listener)
            except BaseException:
                self.close()
                raise
        self.busy = False

    def _greet(self, listener: socket.socket) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while len(self.links) < self.size:
            if wait([listener], 0.1):
                link = Connection(listener.accept()[0].detach())
                self.links[link] = link.recv()
            elif self.process.poll() is not None or time.monotonic() > deadline:
                raise CommError(f"the job of {self.size} ranks did not start\n{self._last_words(0)}")

    def run(self, item: pytest.Item, following: pytest.Item | None) -> tuple[dict[int, Packed], str]:
        """The reports by rank, and, if any is missing, why."""
        self.busy = True
        printed = (self.folder / "output").stat().st_size
        by_rank: dict[int, Packed] = {}
        # The ranks print their stacks at the timeout itself.
        deadline = time.monotonic() + timeout_of(item) + 1
        cause = f"did not finish within {timeout_of(item):g} s"
        try:
            for link in self.links:
                link.send((item.nodeid, following and following.nodeid, timeout_of(item)))
            while pending := [link for link, rank in self.links.items() if rank not in by_rank]:
                ready: list[Any] = wait(pending, max(0, deadline - time.monotonic()))
                if not ready:
                    break
                for link in ready:
                    by_rank[self.links[link]] = packed = link.recv()
                    if raised(packed) and time.monotonic() + GRACE_SECONDS < deadline:
                        deadline, cause = time.monotonic() + GRACE_SECONDS, "had to be stopped"
        except (EOFError, ConnectionError):
            cause = "did not finish, because the job ended"
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(GRACE_SECONDS)
        missing = set(range(self.size)) - set(by_rank)
        self.busy = bool(missing)
        return by_rank, f"{name_ranks(missing)} {cause}\n{self._last_words(printed)}" if missing else ""

    def _last_words(self, start: int) -> str:
        return (self.folder / "output").read_bytes()[start:].decode(errors="replace").strip()

    def close(self) -> None:
        """Idle ranks exit when their sockets close; busy ones are ended."""
        for link in self.links:
            link.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0 if self.busy else _STOP_SECONDS)
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_SECONDS)
        self.process.kill()
        self.process.wait()
        self.scratch.cleanup()


def _coverage_prefix() -> list[str]:
    """If this process measures coverage, the ranks do too, into files that are combined with its own."""
    current = sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None
    if current is None:
        return []
    settings = current.config
    words = ["-m", "coverage", "run", "--parallel-mode", f"--data-file={Path(settings.data_file).absolute()}"]
    words += ["--branch"] * settings.branch
    words += [f"--source={','.join(settings.source)}"] if settings.source else []
    return words + ([f"--rcfile={settings.config_file}"] if settings.config_file else [])
