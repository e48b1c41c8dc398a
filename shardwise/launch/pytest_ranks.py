"""A rank's side of multi-rank tests, in a job that plain pytest started or under `mpiexec pytest`."""

from __future__ import annotations

import faulthandler
import json
import os
import re
import sys
from collections.abc import Generator
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from shardwise.comm.diagnosis import Status
from shardwise.comm.world import world
from shardwise.launch.pytest_hypothesis import same_examples
from shardwise.launch.pytest_reports import GRACE_SECONDS, Packed, merge, pack, publish, raised, timeout_of

ORDER_VARIABLE = "SHARDWISE_PYTEST_JOB"
"""Set for the ranks that plain pytest starts: the folder with their orders and the controller's socket."""

_FINISHED = Status("finished the test")

# These belong to the controlling pytest, which selects, reports and measures.
_CONTROLLERS_OPTIONS: dict[str, Any] = {
    "xmlpath": None,
    "basetemp": None,
    "keyword": "",
    "markexpr": "",
    "lf": False,
    "failedfirst": False,
    "stepwise": False,
    "usepdb": False,
    "trace": False,
    "numprocesses": 0,
    "dist": "no",
    "no_cov": True,
    "no_cov_should_warn": False,
    "cov_source": [],
    "report_log": None,
    "htmlpath": None,
}


class _RankSession:
    def __init__(self, temporary: Path) -> None:
        self.temporary = temporary
        self.tests_run = 0
        # Made before pytest captures the test's output, which a crash would take with it.
        self.stderr = os.fdopen(os.dup(2), "w")

    def run(self, item: pytest.Item, following: pytest.Item | None, timeout: float, exit: bool) -> Packed:
        self.tests_run += 1
        world().watch.stream = self.stderr
        faulthandler.dump_traceback_later(timeout, file=self.stderr, exit=exit)
        try:
            with same_examples(item, f"{self.temporary} {item.nodeid}"):
                return pack(item.config, runtestprotocol(item, log=False, nextitem=following))
        finally:
            faulthandler.cancel_dump_traceback_later()

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any], request: Any) -> Path | None:
        """`tmp_path` is one folder for all ranks."""
        if fixturedef.argname != "tmp_path" or fixturedef.func.__module__ != "_pytest.tmpdir":
            return None
        path = self.temporary / "{}-{}".format(re.sub(r"\W", "_", request.node.name)[:30], self.tests_run)
        path.mkdir(exist_ok=True)
        fixturedef.cached_result = (path, fixturedef.cache_key(request), None)
        return path


class WorkerSession(_RankSession):
    """Runs the tests that the controller names, and sends it the reports."""

    def __init__(self, folder: Path) -> None:
        order = json.loads((folder / "order.json").read_text())
        super().__init__(Path(order["temporary"]))
        sys.path[:] = order["path"]
        self.folder = folder
        self.wanted = {path for file in map(Path, order["files"]) for path in (file, *file.parents)}

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, Any, Any]:
        _drop_controllers_options(early_config.known_args_namespace)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        _drop_controllers_options(config.option)
        return (yield)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return None if collection_path in self.wanted else True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        rank = world().rank
        with Client(str(self.folder / "socket")) as link:
            link.send(rank)
            while True:
                try:
                    name, following, timeout = link.recv()
                except (EOFError, ConnectionError):
                    return True
                if name not in items:
                    raise pytest.UsageError(
                        f"rank {rank} found no {name}; test ids must not vary between runs"
                    )
                item = items[name]
                # The hook, unlike the bare protocol, applies the warning filters.
                self.pending = link, timeout
                item.ihook.pytest_runtest_protocol(item=item, nextitem=items.get(following))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        link, timeout = self.pending
        link.send(self.run(item, nextitem, timeout, exit=False))
        world().watch.meet(_FINISHED)
        return True


class LaunchedSession(_RankSession):
    """Under `mpiexec pytest`, every rank learns every outcome, and rank 0 shows them."""

    def __init__(self, config: pytest.Config) -> None:
        self.comm = world().comm.Dup()
        folder = config._tmp_path_factory.mktemp("ranks") if self.comm.rank == 0 else None  # type: ignore[attr-defined]
        super().__init__(self.comm.bcast(folder))
        if self.comm.rank:
            config.get_terminal_writer()._file = open(os.devnull, "w")  # noqa: SIM115
            for plugin in config.pluginmanager.get_plugins():
                if type(plugin).__name__ == "LogXML":
                    plugin.logfile = os.devnull

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        mine = self.run(item, nextitem, timeout_of(item), exit=True)
        if raised(mine):
            failures = "\n".join(r.longreprtext for r in merge(item, {self.comm.rank: mine}) if r.longrepr)
            status = Status(f"failed {item.nodeid}", error=failures, code=1)
            world().watch.meet(status, GRACE_SECONDS)
        else:
            world().watch.meet(_FINISHED)
        publish(item, merge(item, dict(enumerate(self.comm.allgather(mine)))))
        return True


def _drop_controllers_options(options: Any) -> None:
    for name, value in _CONTROLLERS_OPTIONS.items():
        if hasattr(options, name):
            setattr(options, name, value)
