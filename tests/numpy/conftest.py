import pytest

from shardwise.comm.settings import settings


@pytest.fixture
def split_from(monkeypatch):
    """Sets `distribute_from` for one test."""
    return lambda nbytes: monkeypatch.setattr(settings, "distribute_from", nbytes)
