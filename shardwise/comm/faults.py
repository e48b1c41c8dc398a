"""A rank that raises, exits or returns early ends the whole job, with a message that names it."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook joins threads, and must run after ours)
import io
import math
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

from shardwise.comm.diagnosis import Status, report
from shardwise.comm.environment import launched_as
from shardwise.comm.log import user_source
from shardwise.comm.watch import INTERRUPTED, Watch, abort, flush_output

# A rank's child processes inherit the launcher's variables, but are no ranks.
RANK_PROCESS_VARIABLE = "SHARDWISE_RANK_PID"

_guard: _Guard | None = None


def guard_start() -> None:
    """Under a launcher, cover the time before MPI starts, when the other ranks may be waiting already."""
    pid = str(os.getpid())
    if launched_as()[1] > 1 and os.environ.setdefault(RANK_PROCESS_VARIABLE, pid) == pid:
        _the_guard().hook()
        # An abort loses what is buffered, and unbuffered prints of several ranks mix within a line.
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(line_buffering=True, write_through=False)


def guard(mpi: Any, watch: Watch) -> None:
    if mpi.COMM_WORLD.size == 1:
        return
    the_guard = _the_guard()
    if the_guard.watch is None:
        the_guard.watch = watch
        atexit.register(the_guard.leave)
        atexit.register(the_guard.end_forked_child)
        if mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            # The only hook that runs before Python waits for the program's other threads.
            threading._register_atexit(the_guard.on_end_of_main)  # type: ignore[attr-defined]
        # MPI deletes this attribute first thing in an explicit MPI.Finalize().
        key = mpi.Comm.Create_keyval(delete_fn=lambda *_: the_guard.leave())
        mpi.COMM_SELF.Set_attr(key, None)
    if watch.aborts:
        the_guard.hook()
    else:
        the_guard.unhook()


def _the_guard() -> _Guard:
    global _guard
    _guard = _guard or _Guard()
    return _guard


class _Guard:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.watch: Watch | None = None
        self.status = Status("finished its program (it returned or exited)", ended=True)
        self.left = False
        self.child_code = 0
        """In a forked child, the status that it passed to `sys.exit`."""
        self.other_hook, self.plain_exit = sys.excepthook, sys.exit

    @property
    def active(self) -> bool:
        return os.getpid() == self.pid and not self.left and (self.watch is None or self.watch.aborts)

    def hook(self) -> None:
        if sys.excepthook != self.on_exception:
            self.other_hook = sys.excepthook
        sys.excepthook, sys.exit = self.on_exception, self.exit

    def unhook(self) -> None:
        if sys.excepthook == self.on_exception:
            sys.excepthook = self.other_hook
        if sys.exit == self.exit:
            sys.exit = self.plain_exit

    def on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        # A hook that was installed on top of this one may call it in turn.
        other_hook, self.other_hook = self.other_hook, sys.__excepthook__
        if not self.active or other_hook is not sys.__excepthook__:
            other_hook(kind, error, trace)
        if not self.active or self.status.code:
            return
        if isinstance(error, KeyboardInterrupt):
            self.fail(Status("got Ctrl-C", ended=True, code=INTERRUPTED))
        else:
            text = "".join(traceback.format_exception(kind, error, trace))
            self.fail(Status("failed", ended=True, error=text, code=1))

    def exit(self, status: object = None, /) -> NoReturn:
        in_main = threading.current_thread() is threading.main_thread()
        is_watched = in_main and (self.active or os.getpid() != self.pid)
        raise _WatchedExit(status) if is_watched and status not in (None, 0) else SystemExit(status)

    def fail(self, status: Status) -> None:
        self.status = status
        if self.watch is None:
            _fail_before_start(status)
        elif self.watch.verdict is None:
            self.watch.call_roll(status, "")
        else:
            self.watch.say(report("", {self.watch.rank: status}, 1))
            abort(status.code)

    def on_end_of_main(self) -> None:
        """`leave` comes only after the last thread, which may be never. Till then, another stands in."""
        if self.watch is not None and os.getpid() == self.pid:
            self.watch.main_has_ended, self.watch.usual_thread = True, None
            if sum(not thread.daemon for thread in threading.enumerate()) > 1:
                # Python 3.12.0 to 3.12.2 start no thread this late.
                with suppress(RuntimeError):
                    threading.Thread(target=self._stand_in, args=(self.watch,), daemon=True).start()

    def _stand_in(self, watch: Watch) -> None:
        status = Status("ended its main thread (it returned or exited), but others run on")
        while watch.verdict is None:
            time.sleep(0.05)
            with watch.turns.listening:
                if self.left:
                    return
                if watch.turns.turn.acquire(blocking=False):
                    watch.check_ended_main(status)
                    watch.turns.turn.release()

    def end_forked_child(self) -> None:
        """mpi4py would go on to finalize MPI, over the connections that the child shares with its rank."""
        if os.getpid() != self.pid:
            flush_output()
            os._exit(self.child_code or hasattr(sys, "last_value"))

    def leave(self) -> None:
        """Stay until all ranks have ended, to tell those that wait for this one."""
        if self.watch is not None and os.getpid() == self.pid and not self.left:
            with self.watch.turns.listening:
                self.left = True
            try:
                self.watch.meet(self.status)
            except KeyboardInterrupt:
                self.watch.call_roll(Status("got Ctrl-C", ended=True, code=INTERRUPTED), "")


class _WatchedExit(SystemExit):
    """Python has no hook for a SystemExit that nothing catches, but it does read the code of one."""

    def __init__(self, status: object) -> None:
        super().__init__(status)
        self.status = status
        self.source = user_source()

    @property
    def code(self) -> Any:
        read_by_interpreter = sys._getframe().f_back is None
        if not read_by_interpreter or self.status in (None, 0):
            return self.status
        if not _the_guard().active:
            _the_guard().child_code = self.status if isinstance(self.status, int) else 1
            return self.status
        if isinstance(self.status, int):
            status = Status(f"called sys.exit({self.status})", self.source, ended=True, code=self.status)
        else:
            status = Status("exited", self.source, ended=True, error=str(self.status), code=1)
        _the_guard().fail(status)
        return status.code

    @code.setter
    def code(self, status: object) -> None:
        self.status = status


def _fail_before_start(status: Status) -> None:
    """There is no roll to call yet. Higher ranks hold back, and if a lower one fails too, it ends them."""
    rank = launched_as()[0]
    time.sleep(rank and 1.5 + 0.1 * math.log2(rank))
    sys.stdout.flush()
    sys.stderr.write(report("", {rank: status}, 1) + "\n")
    sys.stderr.flush()
    abort(status.code)
