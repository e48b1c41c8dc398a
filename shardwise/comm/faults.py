"""A fault on one rank ends the whole job."""

import sys
import traceback
from types import TracebackType
from typing import Any


def install_hooks(comm: Any) -> None:
    if comm.size == 1:
        return

    def report_and_abort(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        text = "".join(traceback.format_exception(kind, error, trace))
        sys.stdout.flush()
        print(f"shardwise: rank {comm.rank} failed\n{text}", end="", file=sys.stderr, flush=True)
        comm.Abort(1)

    sys.excepthook = report_and_abort
