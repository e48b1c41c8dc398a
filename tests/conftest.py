import pytest

import shardwise as sw


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes): run the test on MPI jobs of these sizes")


def pytest_collection_modifyitems(items):
    """Keep the tests that are meant for this job's size."""
    markers = [item.get_closest_marker("ranks") for item in items]
    items[:] = [i for i, m in zip(items, markers, strict=True) if sw.world_size() in (m.args if m else (1,))]


@pytest.fixture
def mesh():
    return sw.init_mesh()
