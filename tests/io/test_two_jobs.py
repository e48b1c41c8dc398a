"""Jobs that save to one path at once, or load it meanwhile, each see one whole save."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

import shardwise as sw
from shardwise import Shard
from shardwise.io import FileError, sources, staging
from shardwise.io.staging import Staging
from tests.io.test_atomicity import NAMES, files_in, saved_step, state
from tests.io.test_checkpoints import on_first_rank

SAVES_AGAIN_AND_AGAIN = """
import sys
import shardwise as sw

mesh, step = sw.init_mesh(), int(sys.argv[2])
for index in range(25):
    for name in ("checkpoint", "export.safetensors"):
        for path in (f"{sys.argv[1]}/{name}", f"{sys.argv[1]}/{index}/{name}"):
            sw.save(path, {"w": sw.full(50_000, float(step), mesh, [sw.Shard(0)]), "step": step})
"""

STOPS_WHILE_SAVING = """
import os, sys
import shardwise as sw

def stop(_):
    if not os.fork():
        print("a worker lives on", flush=True)
    sys.stdin.read()
    os._exit(0)

os.fsync = stop
sw.save(sys.argv[1], {"w": sw.full(50_000, 2.0, sw.init_mesh()), "step": 2})
"""


@contextmanager
def another_job_saving(path):
    other = Staging(path, is_checkpoint=not path.suffix)
    on_first_rank(other.claim)
    try:
        yield other
    finally:
        on_first_rank(other.release)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES)
def test_a_path_that_stays_locked_is_refused(tmp_path, mesh, monkeypatch, name):
    monkeypatch.setattr(staging, "_LONGEST_WAIT_SECONDS", 0.0)
    for step in (1, 2):
        with another_job_saving(tmp_path / name):
            files = files_in(tmp_path)
            with pytest.raises(FileError, match="another job"):
                sw.save(tmp_path / name, state(0, mesh))
            assert files_in(tmp_path) == files
        sw.save(tmp_path / name, state(step, mesh))
        assert saved_step(tmp_path / name, mesh) == step


@pytest.mark.parametrize("name", NAMES)
def test_the_second_job_waits_for_the_first(tmp_path, monkeypatch, name):
    mesh, waits = sw.init_mesh(), []
    with another_job_saving(tmp_path / name) as other:

        def finish(_):
            waits.append(other.publish_folder() if name == "checkpoint" else None)
            other.release()

        monkeypatch.setattr(staging.time, "sleep", finish)
        sw.save(tmp_path / name, state(2, mesh))
    assert len(waits) == 1
    assert saved_step(tmp_path / name, mesh) == 2
    assert os.listdir(tmp_path) == [name]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_killed_job_blocks_nobody_though_its_worker_lives(tmp_path, monkeypatch, name):
    mesh, command = sw.init_mesh(), [sys.executable, "-c", STOPS_WHILE_SAVING, tmp_path / name]
    monkeypatch.setattr(staging, "_LONGEST_WAIT_SECONDS", 0.0)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline()
        with pytest.raises(FileError, match="another job"):
            sw.save(tmp_path / name, state(3, mesh))
        job.kill()
        assert job.wait() == -signal.SIGKILL
        sw.save(tmp_path / name, state(3, mesh))
    assert saved_step(tmp_path / name, mesh) == 3
    assert os.listdir(tmp_path) == [name]


@pytest.mark.slow
def test_two_jobs_that_race(tmp_path):
    (script := tmp_path / "job.py").write_text(SAVES_AGAIN_AND_AGAIN)
    command, folder = [sys.executable, "-m", "shardwise", "run", "-n", "2", script], tmp_path / "saved"
    jobs = [subprocess.Popen([*command, folder, step]) for step in "12"]
    try:
        assert [job.wait(120) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.terminate()
    paths = [path for name in NAMES for path in folder.rglob(name)]
    assert len(paths) == 52 and {saved_step(path, sw.init_mesh()) for path in paths} <= {1, 2}
    assert not list(folder.rglob(".*"))


def test_a_file_system_without_locks_still_takes_saves(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(staging.fcntl, "flock", flock)
    with pytest.warns(UserWarning, match="has no locks"):
        sw.save(tmp_path / "c", state(1, sw.init_mesh()))
    assert saved_step(tmp_path / "c", sw.init_mesh()) == 1


def test_the_file_that_a_killed_save_of_release_0_1_left(tmp_path):
    (tmp_path / ".x.npy.saving").write_bytes(b"half")
    sw.save_npy(tmp_path / "x", sw.ones(3, sw.init_mesh()))
    assert os.listdir(tmp_path) == ["x.npy"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES)
def test_a_save_that_lands_in_the_middle_of_a_load(tmp_path, mesh, monkeypatch, name):
    for step, folder in ((1, "old"), (2, "new")):
        sw.save(tmp_path / folder / name, state(step, mesh))
    tags = sources.Source.tags

    def replace_once(source):
        if sw.rank() == 1 and (tmp_path / "new").exists():
            (tmp_path / "old").rename(tmp_path / "gone")
            (tmp_path / "new").rename(tmp_path / "old")
        return tags(source)

    monkeypatch.setattr(sources.Source, "tags", replace_once)
    loaded = sw.load(tmp_path / "old" / name, mesh, {"w": [Shard(0)]})
    assert loaded["step"] == 2 and (loaded["w"].numpy() == 2).all()
