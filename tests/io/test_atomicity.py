"""Whatever stops a save, the path holds the old contents or the new ones, whole."""

import errno
import itertools
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from shardwise.io import FileError, stored
from tests.io.test_checkpoints import on_first_rank

NAMES = ["checkpoint", "export.safetensors"]

# Python announces every open, mkdir, rename and remove to audit hooks. A forked copy of this job
# kills itself before the first, then another before the second, and so on.
KILLED_SAVES = """
import itertools, os, shutil, signal, sys
from pathlib import Path
import shardwise as sw

root, name = Path(sys.argv[1]), sys.argv[2]
state = {"w": sw.full(50_000, 2.0, sw.init_mesh()), "step": 2}
for survived in itertools.count():
    folder = shutil.copytree(root / "before", root / f"after{survived}")
    if not os.fork():
        calls = itertools.count()
        def die(event, arguments):
            touches = event.startswith(("open", "os.")) and str(folder) in str(arguments)
            if touches and next(calls) == survived:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(die)
        sw.save(folder / name, state)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(status)
"""

ONE_RANK_DIES = """
import os, signal, sys
import shardwise as sw

if sw.rank() == 1:
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
sw.save(sys.argv[1], {"w": sw.full(50_000, 2.0, sw.init_mesh(), [sw.Shard(0)]), "step": 2})
"""


def state(step, mesh, length=50_000):
    return {"w": sw.full(length, float(step), mesh, [Shard(0)]), "step": step}


def saved_step(path, mesh):
    loaded = sw.load(path, mesh)
    assert (loaded["w"].numpy() == loaded["step"]).all()
    return loaded["step"]


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("before", [None, 1])
def test_a_kill_at_every_step(tmp_path, name, before):
    mesh = sw.init_mesh()
    (tmp_path / "before").mkdir()
    if before:
        sw.save(tmp_path / "before" / name, state(before, mesh))
    subprocess.run([sys.executable, "-c", KILLED_SAVES, tmp_path, name], check=True, timeout=60)
    paths = [folder / name for folder in tmp_path.glob("after*")]
    steps = [saved_step(path, mesh) if path.exists() else None for path in paths]
    assert set(steps) == {before, 2}
    assert steps.count(before) > 4
    for path in paths:
        sw.save(path, state(3, mesh))
        assert saved_step(path, mesh) == 3
        assert len(files_in(path.parent)) == (2 if path.is_dir() else 1)


def test_one_rank_of_a_job_is_killed(tmp_path):
    script, path = tmp_path / "job.py", tmp_path / "checkpoint"
    script.write_text(ONE_RANK_DIES)
    sw.save(path, state(1, sw.init_mesh()))
    job = subprocess.run([sys.executable, "-m", "shardwise", "run", "-n", "2", script, path], timeout=60)
    assert job.returncode != 0
    assert len(files_in(path)) > 2
    assert saved_step(path, sw.init_mesh()) == 1


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", NAMES)
def test_one_ranks_disk_stops_taking_data(tmp_path, mesh, name):
    sw.save(tmp_path / name, state(1, mesh))
    files, limits = files_in(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    # The partial tensor's reduction comes after the failed write, and still needs all ranks.
    larger = {**state(2, mesh, 600_000), "later": sw.ones(3, mesh, [sw.Partial()])}
    try:
        if sw.rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
        for path in (tmp_path / name, tmp_path / f"new-{name}"):
            with pytest.raises(FileError, match="rank 1") as caught:
                sw.save(path, larger)
            assert caught.value.errno == errno.EFBIG
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert saved_step(tmp_path / name, mesh) == 1
    assert files_in(tmp_path) == files


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES)
def test_a_full_disk_at_every_flush(tmp_path, mesh, monkeypatch, name):
    def fsync(_):
        if sw.rank() == 0 and next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(stored.os, "fsync", fsync)
    steps = []
    for failing in itertools.count():
        calls = itertools.repeat(None)
        sw.save(tmp_path / name, state(1, mesh))
        calls = itertools.count()
        try:
            sw.save(tmp_path / name, state(2, mesh))
            break
        except OSError as error:
            assert error.errno == errno.ENOSPC, failing
        steps.append(saved_step(tmp_path / name, mesh))
    # The last flush comes after the switch.
    assert steps == [1] * max(len(steps) - 1, 1) + [2]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("file", ["notes.txt", "index.json", "model.safetensors"])
def test_other_peoples_files_are_never_replaced(tmp_path, mesh, file):
    on_first_rank(lambda: (tmp_path / file).write_text("{}"))
    for path in (tmp_path, tmp_path / file / "below"):
        with pytest.raises(FileError):
            sw.save(path, state(1, mesh))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(file, "{}")]


def test_files_added_to_a_checkpoint_stay(tmp_path):
    mesh = sw.init_mesh()
    sw.save(tmp_path, state(1, mesh))
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(FileError, match="not a checkpoint"):
        sw.save(tmp_path / "tokenizer.json", {"x": np.ones(1)})
    sw.save(tmp_path, state(2, mesh))
    assert saved_step(tmp_path, mesh) == 2
    assert (tmp_path / "tokenizer.json").read_text() == "{}"
