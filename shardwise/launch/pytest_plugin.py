"""The pytest plugin: `@pytest.mark.ranks(2, 4)` runs a test on MPI jobs of those sizes.

Plain pytest drives one job a size (`pytest_jobs`), whose ranks run `pytest_ranks`. In a suite without the
marker, nothing here starts MPI or changes a report.
"""

from __future__ import annotations

import os
from pathlib import Path

import pytest

from shardwise.comm.environment import launched_as
from shardwise.comm.world import init_mesh
from shardwise.launch.pytest_jobs import Controller
from shardwise.launch.pytest_ranks import ORDER_VARIABLE, LaunchedSession, WorkerSession
from shardwise.launch.pytest_reports import SIZE_FIXTURE, size_of
from shardwise.layout import ProcessMesh

_WORKER = "shardwise-worker"


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    parser.addini("ranks_timeout", "seconds after which a multi-rank test counts as hung", default="300")
    # No later hook is early enough to keep other plugins from acting on the controller's options.
    if folder := os.environ.pop(ORDER_VARIABLE, None):
        pluginmanager.register(WorkerSession(Path(folder)), _WORKER)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ranks(*sizes, timeout=None): run the test on MPI jobs of these sizes")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker is None:
        return
    sizes = marker.args
    if not sizes or not all(type(n) is int and n > 0 for n in sizes) or set(marker.kwargs) - {"timeout"}:
        pytest.fail(
            f"{metafunc.definition.nodeid}: the marker takes positive world sizes and a timeout, "
            "as in @pytest.mark.ranks(2, 4, timeout=60)",
            pytrace=False,
        )
    metafunc.fixturenames.append(SIZE_FIXTURE)
    metafunc.parametrize(SIZE_FIXTURE, list(dict.fromkeys(sizes)), ids="ranks{}".format)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.pluginmanager.has_plugin(_WORKER) or not any(map(size_of, items)):
        return
    size = launched_as()[1]
    if size == 1:
        # One job at a time: the tests of a size run together.
        items.sort(key=lambda item: size_of(item) or 1)
        config.pluginmanager.register(Controller(config))
    else:
        config.hook.pytest_deselected(items=[item for item in items if size_of(item) != size])
        items[:] = [item for item in items if size_of(item) == size]
        config.pluginmanager.register(LaunchedSession(config))


@pytest.fixture(scope="session")
def mesh() -> ProcessMesh:
    """The 1-D mesh of all ranks that run this test."""
    return init_mesh()
