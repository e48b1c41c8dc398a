"""The program that the ranks of a job started by `pytest_jobs` run."""

import json
import sys
from pathlib import Path

import pytest

from shardwise.launch.pytest_ranks import WORKER, WorkerSession


def main(folder: Path) -> int:
    order = json.loads((folder / "order.json").read_text())
    sys.path[:] = order["path"]
    session = WorkerSession(folder, order["files"], Path(order["temporary"]))
    session.__name__ = WORKER  # type: ignore[attr-defined]
    return pytest.main(order["arguments"], plugins=[session])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
