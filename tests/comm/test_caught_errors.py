"""After an error that only some ranks had, a program is right or its job ends and names the error."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from shardwise.comm.watch import Watch
from shardwise.comm.world import world
from tests.launch.jobs import run, with_mpiexec
from tests.support import assert_same, slow

JOB = Path(__file__).with_name("catching_job.py")
either_mode = pytest.mark.parametrize("wrap", [lambda fn: fn, sw.compile], ids=["eager", "compiled"])


@pytest.mark.parametrize(
    ("case", "error"),
    [
        ("retries", "LinAlgError"),
        slow("retries compiled", "LinAlgError"),
        slow("retries_after_all_failed", "LinAlgError"),
        slow("skips", "IndexingError"),
        slow("skips compiled", "IndexingError"),
        slow("skips_the_last", "IndexingError"),
        slow("accumulates_gradients", "IndexingError"),
        slow("saves", "LinAlgError"),
        slow("overflows", "FloatingPointError"),
        slow("overflows compiled", "FloatingPointError"),
        slow("raises_in_its_own_op", "KeyError"),
    ],
)
def test_going_on_alone_ends_the_job(case, error, tmp_path):
    status, output = run(with_mpiexec(2, JOB, *case.split()), tmp_path)
    assert status != 0, output
    assert re.search(f"rank 1 (caught|went on after) {error} at catching_job.py", output)
    assert ("finished early" if case == "skips_the_last" else "ranks are out of step") in output
    assert case == "skips_the_last" or "got" not in output
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.slow
def test_so_it_does_after_transfers_among_ranks_that_all_succeeded():
    status, output = run(with_mpiexec(4, JOB, "skips_on_a_grid"))
    assert status != 0
    assert "ranks are out of step" in output
    assert "got" not in output


@pytest.fixture
def said(mesh, monkeypatch):
    # This transfer tells of any failure in an earlier test.
    sw.ones(9, mesh, [Shard(0)]).numpy()
    lines = []
    monkeypatch.setattr(world().watch, "say", lines.append)
    return lines


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("error")
def test_errors_that_cannot_be_followed_up_are_mentioned(mesh, said):
    x = sw.shard_tensor(np.array([1.0, -1.0]), mesh, [Shard(0)])
    with suppress(RuntimeWarning):
        np.sqrt(x)
    x.numpy()
    with suppress(ValueError):
        sw.from_local(np.ones(1 + sw.rank()), mesh, [Shard(0)], shape=(2,))
    x.numpy()
    errors = [re.search(r"rank 1 went on after (\w+)", line)[1] for line in said]
    assert errors == ([] if sw.rank() else ["RuntimeWarning", "ShapeError"])


@pytest.mark.ranks(2, 3)
@either_mode
@pytest.mark.parametrize("reads", [True, False])
def test_ranks_may_agree_to_skip(mesh, wrap, reads, said):
    whole = np.arange(10.0).reshape(5, 2)
    table = sw.shard_tensor(whole, mesh)
    batches = [[0, 1, 2], [2, 3, 99], [99, 0, 1], [3, 4, 4], [1, 99, 99], [99, 99, 99], [0, 0, 2]]

    def program():
        total = 0
        for ids in batches:
            ids = sw.shard_tensor(np.array(ids), mesh, [Shard(0)])
            try:
                rows, is_bad = sw.embedding(ids, table) * sw.embedding(ids, table), False
            except IndexError:
                is_bad = True
            if not world().comm.allreduce(is_bad):
                total = total + (float(rows.sum()) if reads else rows.sum())
        return float(total)

    assert wrap(program)() == sum((whole[ids] ** 2).sum() for ids in batches if 99 not in ids)
    assert said == []


@pytest.mark.ranks(2, 3)
@either_mode
def test_an_error_that_all_ranks_have_may_be_caught(mesh, wrap):
    whole = np.stack([-np.eye(2)] * 3)

    def program(x):
        try:
            return np.linalg.cholesky(x).sum(axis=0)
        except np.linalg.LinAlgError:
            return np.linalg.cholesky(x + 5 * np.eye(2)).sum(axis=0)

    assert_same(wrap(program)(sw.shard_tensor(whole, mesh, [Shard(0)])), 6 * np.eye(2))


@pytest.mark.ranks(2)
def test_nothing_is_said_while_all_is_well_though_one_rank_does_more(mesh, said, monkeypatch):
    table, ids = sw.ones((5, 2), mesh), sw.shard_tensor(np.arange(4), mesh, [Shard(0)])
    monkeypatch.setattr(Watch, "send_notices", None)
    for _ in range(sw.rank()):
        sw.embedding(ids, table)
    assert float(sw.embedding(ids, table).sum()) == 8


@pytest.mark.ranks(2)
def test_a_reduction_among_all_ranks_ends_the_tracking(mesh):
    rows = sw.embedding(sw.shard_tensor(np.arange(4), mesh, [Shard(0)]), sw.ones((5, 2), mesh))
    assert rows.sum()._origin is not None
    assert np.sqrt(rows.sum())._origin is None
