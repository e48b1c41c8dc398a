"""Settings, strict mode, sw.init and the wording of reports."""

import dataclasses
import math

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.comm import settings as module
from shardwise.comm.diagnosis import Status, name_ranks, report
from shardwise.comm.settings import read_environment, settings
from shardwise.comm.world import world
from shardwise.errors import ArgumentError, CommError, UsageError
from tests.support import assert_same, sample


@pytest.fixture(autouse=True)
def restore_settings(monkeypatch):
    monkeypatch.setattr(module, "_configured", set())
    for name, value in dataclasses.asdict(settings).items():
        monkeypatch.setattr(settings, name, value)


def test_configure_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("SHARDWISE_STRICT", "True")
    monkeypatch.setenv("SHARDWISE_TIMEOUT", "inf")
    monkeypatch.setenv("SHARDWISE_WARN_AFTER", "5")
    monkeypatch.setenv("SHARDWISE_OVERLAP", "0")
    sw.configure(warn_after=7)
    read_environment()
    assert dataclasses.astuple(settings) == (True, 7, math.inf, 2**20, False)


@pytest.mark.parametrize(("name", "text"), [("TIMEOUT", "5m"), ("TIMEOUT", "nan"), ("STRICT", "maybe")])
def test_a_bad_variable_is_named(monkeypatch, name, text):
    monkeypatch.setenv(f"SHARDWISE_{name}", text)
    with pytest.raises(ArgumentError, match=f"SHARDWISE_{name} is .*{text}"):
        read_environment()


def test_a_bad_setting_changes_nothing():
    with pytest.raises(ArgumentError, match="timeout is a positive number"):
        sw.configure(warn_after=3, timeout=0)
    assert settings.warn_after != 3


@pytest.mark.ranks(4)
def test_strict_mode_finds_replicas_that_differ():
    sw.configure(strict=True)
    mesh = sw.init_mesh((2, 2))
    odd = np.full((2, 3), float(sw.rank() == 3))
    with pytest.raises(CommError, match=r"shard_tensor is declared replicated.* rank 0 and rank 3"):
        sw.shard_tensor(odd, mesh, [Shard(0), Shard(1)])
    with pytest.raises(CommError, match=r"from_local is declared replicated.* rank 2 and rank 3"):
        sw.from_local(odd, mesh, [Shard(0), Replicate()], shape=(4, 3))
    with pytest.raises(CommError, match="rank 1 and rank 3"):
        sw.from_local(odd, mesh, [Replicate(), Partial()])


@pytest.mark.ranks(3)
def test_strict_mode_passes_a_right_program_and_logs_nothing(mesh):
    sw.configure(strict=True)
    whole = sample((5, 4))
    whole[0, 0] = np.nan
    with sw.comm_log() as log:
        x = sw.shard_tensor(np.asfortranarray(whole) if sw.rank() else whole, mesh, [Shard(0)])
        y = sw.shard_tensor(whole, sw.ProcessMesh([0, 2]))
    assert log.events == []
    assert_same((x * whole).sum(axis=0), (whole * whole).sum(axis=0))
    assert_same(y, whole)


@pytest.mark.ranks(2)
def test_init_refuses_another_world():
    mpi = world().mpi
    sw.init(mpi.COMM_WORLD)
    with pytest.raises(UsageError, match="already started"):
        sw.init(mpi.COMM_SELF)
    for wrong in (mpi.COMM_NULL, 4):
        with pytest.raises(ArgumentError, match="intracommunicator"):
            sw.init(wrong)


def test_ranks_are_named_in_runs():
    assert [name_ranks(r) for r in ([1], [1, 0], [7, 0, 2, 3, 4])] == [
        "rank 1",
        "ranks 0, 1",
        "ranks 0, 2-4, 7",
    ]


def test_a_report_on_thousands_of_ranks_stays_short():
    statuses = {
        r: Status("failed", ended=True, error=f"Traceback\nKeyError: {r}", code=1) for r in range(2048)
    }
    statuses |= {r: Status("all_reduce", "train.py:9", (r - 2048,)) for r in range(2048, 4096)}
    text = report("", statuses, 4096)
    assert text.count("Traceback") == 4
    assert "... and 4064 more rows" in text
    assert len(text.splitlines()) < 120
