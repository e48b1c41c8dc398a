"""A function that gains a rule keeps its replicated result wherever the fallback gave one."""

import numpy as np
import pytest

import shardwise as sw
from shardwise import Replicate, Shard
from shardwise.errors import FallbackWarning
from shardwise.ops import fallback
from shardwise.ops.released import once_fell_back
from shardwise.runtime.mode import switched
from tests.support import assert_same, sample

pytestmark = [pytest.mark.ranks(3), pytest.mark.filterwarnings("error")]
A = sample((7, 3))


@once_fell_back
def doubled(x):
    return 2 * x, x.sum()


@once_fell_back
def total(x):
    return doubled(x)[0].sum(0)


@pytest.fixture
def x(mesh, monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    return sw.shard_tensor(A, mesh, [Shard(0)])


def test_results_are_replicated_with_a_warning_if_that_gathers(x):
    with pytest.warns(FallbackWarning, match="doubled.*168 bytes"):
        twice, whole = doubled(x)
    assert twice.placements == whole.placements == (Replicate(),)
    np.testing.assert_array_equal(twice.local, 2 * A)


def test_only_the_outermost_function_replicates(x):
    assert total(x).placements == (Replicate(),)
    assert_same(total(x), 2 * A.sum(0))


def test_results_stay_split_where_the_fallback_raised_and_on_request(x, monkeypatch):
    for scope in (sw.no_implicit_comm(), switched(released_layouts=False)):
        with scope:
            assert doubled(x)[0].placements == (Shard(0),)
    monkeypatch.setattr(fallback, "_limit", A.nbytes - 1)
    assert doubled(x)[0].placements == (Shard(0),)
