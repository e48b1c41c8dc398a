"""The short version of benchmarks/soak.py: with small caches, they fill at once."""

import functools
import gc
import itertools

import pytest

from benchmarks.soak import footprint, rounds
from shardwise.comm import mpi_transport
from shardwise.runtime import cache, dispatch


def function_caches():
    wrapper = type(functools.cache(len))
    return [f for f in gc.get_objects() if type(f) is wrapper and f.__module__.startswith("shardwise.")]


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_nothing_but_bounded_caches_grows_with_new_shapes(monkeypatch):
    monkeypatch.setattr(dispatch, "CACHED_CALLS", 32)
    monkeypatch.setattr(dispatch, "_calls", {})
    monkeypatch.setattr(cache, "CACHED_RESULTS", 1)
    monkeypatch.setattr(mpi_transport, "DIRECT_GROUP_LIMIT", 1)
    monkeypatch.setattr(mpi_transport, "COMMUNICATOR_LIMIT", 4)
    monkeypatch.setattr(mpi_transport.mpi_transport(), "communicators", {})
    work = rounds()

    def after(count):
        list(itertools.islice(work, count))
        assert len(dispatch._calls) <= 32
        dispatch._calls.clear()
        # What an unbounded cache holds stays, and so counts as growth.
        for function in function_caches():
            if function.cache_info().maxsize is not None:
                function.cache_clear()
        return footprint()

    early, late = after(30), after(50)
    assert late["specs"] <= early["specs"] + 10
    assert late["objects"] < early["objects"] + 100
    assert 0 < late["communicators"] <= 4
