"""Hypothesis under the ranks marker."""

import time

import pytest

import shardwise as sw
from shardwise.comm.world import world

hypothesis = pytest.importorskip("hypothesis")
numbers = hypothesis.strategies.lists(hypothesis.strategies.integers(), min_size=1)
# Hypothesis turns its randomness off by itself on a CI server.
few = hypothesis.settings(max_examples=8, derandomize=False, deadline=20)


@pytest.mark.ranks(2)
@few
@hypothesis.given(values=numbers)
def test_ranks_draw_the_same_examples_however_long_they_take(mesh, values):
    time.sleep(0.03 * sw.rank())
    assert world().comm.allgather(values) == [values] * mesh.size()


@pytest.mark.ranks(2)
def test_so_does_an_inner_function():
    drawn = []

    @hypothesis.settings(few, deadline=None, database=None)
    @hypothesis.given(values=numbers)
    def draw(values):
        drawn.append(values)

    draw()
    assert len(drawn) == 8
    assert world().comm.allgather(drawn) == [drawn] * 2
