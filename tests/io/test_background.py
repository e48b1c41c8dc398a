"""Saves that are written while the program goes on."""

import errno
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Shard
from shardwise.io import FileError, stored
from tests.io.test_atomicity import NAMES, files_in, saved_step, state
from tests.support import assert_same, sample

NEVER_WAITS = """
import os, signal, sys
import shardwise as sw

if sw.rank() == 1 and sys.argv[2] == "killed":
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
if sw.rank() == 1 and sys.argv[2] == "failing":
    os.fsync = lambda _: os.close(-1)
sw.save(sys.argv[1], {"w": sw.full(50_000, 2.0, sw.init_mesh(), [sw.Shard(0)]), "step": 2}, background=True)
"""


@pytest.fixture
def disk(monkeypatch):
    """Takes no data from other threads until it is set."""
    ready, write = threading.Event(), stored.write_at

    def write_at(*arguments):
        assert threading.current_thread() is threading.main_thread() or ready.wait(60)
        write(*arguments)

    for module in ("saving", "single_file"):
        monkeypatch.setattr(f"shardwise.io.{module}.write_at", write_at)
    yield ready
    ready.set()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", NAMES)
def test_the_state_is_saved_as_it_was_at_the_call(tmp_path, mesh, disk, name):
    a, plain, history = sample((7, 9_000)), np.zeros(3), [1]
    layouts = {"rows": [Shard(0)], "columns": [Shard(1)], "partial": [Partial()], "whole": None}
    tensors = {key: sw.shard_tensor(a, mesh, layout) for key, layout in layouts.items()}
    pending = sw.save(tmp_path / name, {**tensors, "plain": plain, "history": history}, background=True)
    for x in (*tensors.values(), plain):
        x += 1
    history.append(float(tensors["rows"].sum()))
    assert not (tmp_path / name).exists()
    tensors["rows"].numpy()
    disk.set()
    pending.wait()
    pending.wait()
    assert os.listdir(tmp_path) == [name] and not list(tmp_path.rglob(".*"))
    loaded = sw.load(tmp_path / name, mesh)
    for key in tensors:
        assert_same(loaded[key], a)
    assert loaded["history"] == [1] and not loaded["plain"].any()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES)
def test_later_calls_wait_only_where_they_must(tmp_path, mesh, disk, name):
    sw.save(tmp_path / "other", state(7, mesh))
    sw.save(tmp_path / name, state(1, mesh), background=True)
    assert saved_step(tmp_path / "other", mesh) == 7
    disk.set()
    sw.save(tmp_path / name, state(2, mesh), background=True)
    assert saved_step(tmp_path / name, mesh) == 2


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("failing", [0, 2])
def test_a_full_disk_is_raised_on_every_rank(tmp_path, mesh, monkeypatch, name, failing):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    sw.save(tmp_path / name, state(1, mesh))
    files = files_in(tmp_path)
    assert saved_step(tmp_path / name, mesh) == 1
    with monkeypatch.context() as patch:
        if sw.rank() == failing:
            patch.setattr(os, "fsync", fail)
        if sw.rank() == 2 == failing:
            # It cannot even leave word of its failure.
            patch.setattr("shardwise.io.writer.PendingSave._marker", fail)
        pending = sw.save(tmp_path / name, state(2, mesh), background=True)
        for call in (lambda: sw.save(tmp_path / name, state(3, mesh)), pending.wait):
            with pytest.raises(FileError, match="No space"):
                call()
    assert saved_step(tmp_path / name, mesh) == 1
    assert files_in(tmp_path) == files


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("fate", "step"), [("well", 2), ("failing", 1), ("killed", 1)])
def test_a_program_that_never_waits(tmp_path, name, fate, step):
    (script := tmp_path / "job.py").write_text(NEVER_WAITS)
    sw.save(tmp_path / name, state(1, sw.init_mesh()))
    command = [sys.executable, "-m", "shardwise", "run", "-n", "2", script, tmp_path / name, fate]
    job = subprocess.run(command, timeout=60, capture_output=True, text=True)
    assert saved_step(tmp_path / name, sw.init_mesh()) == step
    assert ("rank 1 cannot save" in job.stderr) == (fate == "failing")
    assert (job.returncode == 0) == (fate == "well")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("background", [False, True])
def test_saving_in_a_compiled_function(tmp_path, mesh, name, background):
    @sw.compile
    def step(w, count):
        w += 1
        sw.save(
            tmp_path / name,
            {"w": 2 * w, "whole": w.reshard(None) + 1, "step": 2 * count},
            background=background,
        )
        w *= 1

    w = state(0, mesh, 9)["w"]
    for count in (1, 2):
        step(w, count)
        assert saved_step(tmp_path / name, mesh) == 2 * count
