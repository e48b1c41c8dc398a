"""The folder in which a save is built, and the lock that keeps other jobs out of it. For rank 0 alone."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import secrets
import shutil
import time
import warnings
from contextlib import suppress
from pathlib import Path

from shardwise.comm.settings import settings
from shardwise.io.errors import FileError, FormatError
from shardwise.io.index import INDEX, SHARD_NAME, read_index
from shardwise.io.stored import staging_path, sync

_LOCK = ".shardwise-lock"
_SCRATCH_NAME = re.compile(r"\.shardwise-[0-9a-f]{12}-.+")
_LONGEST_WAIT_SECONDS = 60.0

_held: set[int] = set()


def _close_inherited_locks() -> None:
    """A forked worker that outlived a killed job would keep its lock."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)


def scratch_name(generation: str, purpose: str) -> str:
    """For a file that one save needs only while it runs."""
    return f".shardwise-{generation}-{purpose}"


class Staging:
    """A checkpoint that exists is its own staging folder; all else is built beside its path.

    The lock lies inside the folder, so it follows a new checkpoint to its name, and the system drops it
    when its holder dies. Each save has file names of its own, which a dying job's ranks cannot touch.
    """

    def __init__(self, path: Path, is_checkpoint: bool) -> None:
        self.path, self._is_checkpoint = path, is_checkpoint
        self._folder = path
        self._lock: int | None = None
        self._may_sweep = False

    def claim(self) -> tuple[str, str]:
        """The folder to write in, and a mark that sets this save's files apart from all others."""
        path = self.path
        if path.exists() and not (path.is_dir() if self._is_checkpoint else path.is_file()):
            raise self._foreign()
        path.parent.mkdir(parents=True, exist_ok=True)
        patience = min(_LONGEST_WAIT_SECONDS, settings.timeout / 2)
        deadline = time.monotonic() + patience
        while not self._try_lock():
            if time.monotonic() > deadline:
                raise FileError(
                    f"another job has been saving there for {patience:g} s; give each job a path of its own"
                )
            time.sleep(0.02)
        if self._folder == path:
            self._require_checkpoint()
        self._may_sweep = True
        self._sweep()
        return str(self._folder), secrets.token_hex(6)

    def publish_folder(self) -> None:
        """Give a new checkpoint its name."""
        if self._folder != self.path:
            self._folder = self._folder.replace(self.path)
            sync(self.path.parent)

    def release(self) -> None:
        """Remove all that is not part of the path's contents now. What fails here, the next save mends."""
        if self._lock is None:
            return
        if self._may_sweep:
            with suppress(OSError, FormatError):
                self._sweep()
        with suppress(OSError):
            (self._folder / _LOCK).unlink()
        self._unlock()
        if self._folder != self.path:
            with suppress(OSError):
                self._folder.rmdir()

    def _place(self) -> Path:
        return self.path if self._is_checkpoint and self.path.exists() else staging_path(self.path)

    def _try_lock(self) -> bool:
        folder = self._folder = self._place()
        if folder != self.path:
            with suppress(OSError):
                folder.unlink()  # Release 0.1 staged a single file under this name.
            with suppress(FileExistsError):
                folder.mkdir()
        try:
            self._lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            _held.add(self._lock)
            _flock(self._lock, self.path)
            # The job before may have removed the lock, or renamed its folder, since it was opened.
            is_current = os.path.samestat(os.fstat(self._lock), (folder / _LOCK).stat())
        except OSError as error:
            self._unlock()
            if error.errno not in (errno.EAGAIN, errno.ENOENT, errno.ESTALE):
                raise
            return False
        if not is_current:
            self._unlock()
        elif folder != self._place():
            self.release()
        return self._lock is not None

    def _unlock(self) -> None:
        if self._lock in _held:
            _held.remove(self._lock)
            os.close(self._lock)
        self._lock = None

    def _require_checkpoint(self) -> None:
        if (self.path / INDEX).exists():
            try:
                read_index(self.path)
            except FormatError as error:
                raise FileError(
                    f"the folder is not a checkpoint that can be replaced, because {error}"
                ) from None
        elif not all(file.name == _LOCK or _is_ours(file) for file in self.path.iterdir()):
            raise self._foreign()

    def _foreign(self) -> FileError:
        kind = "a checkpoint" if self._is_checkpoint else "an ordinary file"
        return FileError(f"it exists and is not {kind}, so it is left alone; choose another path")

    def _sweep(self) -> None:
        """Delete the shards that the index does not name. Files that others put in the folder stay."""
        folder = self._folder
        if folder != self.path:
            (folder / INDEX).unlink(missing_ok=True)
        current = set(read_index(folder).get("files", ())) if (folder / INDEX).exists() else set()
        for file in list(folder.iterdir()):
            if _is_ours(file) and file.name not in current:
                (shutil.rmtree if file.is_dir() else os.unlink)(file)


def _flock(descriptor: int, path: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.ESTALE):
            raise
        warnings.warn(
            f"the file system of {path.parent} has no locks ({error.strerror}), so nothing keeps two jobs "
            "from saving to one path; give each job a path of its own",
            stacklevel=1,
        )


def _is_ours(file: Path) -> bool:
    is_named = SHARD_NAME.fullmatch(file.name) or _SCRATCH_NAME.fullmatch(file.name)
    return bool(is_named) or file == staging_path(file.with_name(INDEX))
