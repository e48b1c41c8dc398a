"""Hypothesis under the ranks marker."""

import sys
import time

import pytest

import shardwise as sw
from shardwise.comm.world import world
from tests.launch.jobs import run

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
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("derandomize", [False, True])
def test_so_does_an_inner_function(derandomize):
    drawn = []

    @hypothesis.settings(max_examples=8, derandomize=derandomize)
    @hypothesis.given(values=numbers)
    def draw(values):
        # Past the default deadline, on one rank.
        time.sleep(0.3 * sw.rank() * (len(drawn) == 1))
        drawn.append(values)

    draw()
    assert len(drawn) == 8
    assert world().comm.allgather(drawn) == [drawn] * 2


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["default", "ci"])
def test_both_hold_on_a_ci_server_and_off_it(profile):
    options = [f"--hypothesis-profile={profile}", "-p", "no:cacheprovider", "-m", "not slow"]
    status, output = run([sys.executable, "-m", "pytest", *options, __file__])
    assert status == 0, output
    assert "3 passed" in output
