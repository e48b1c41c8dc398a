"""One MPI job of the benchmark. Its arguments: a file for the samples, a pattern for works, contenders."""

import importlib
import json
import re
import sys
from pathlib import Path

from tqdm import tqdm

from benchmarks import routing
from benchmarks.contenders import CONTENDERS, NEEDS_ALL_CORES, ON_RANK_0
from benchmarks.timing import Contender, Trial, comm, race


def contender(name: str) -> Contender:
    module, table = CONTENDERS[name]
    return getattr(importlib.import_module(f"benchmarks.{module}"), table) | routing.WORKS.get(name, {})


def prepared(name: str, work: str) -> Trial:
    trial = Trial(lambda: None) if comm.rank and name in ON_RANK_0 else contender(name)[work]()
    return trial._replace(alone=name in NEEDS_ALL_CORES)


def main() -> None:
    path, pattern, *names = sys.argv[1:]
    results = []
    works = dict.fromkeys(work for name in names for work in contender(name) if re.search(pattern, work))
    for work in tqdm(works, "timing", disable=comm.rank > 0 or len(works) < 2):
        results += race(work, {name: prepared(name, work) for name in names if work in contender(name)})
    if comm.rank == 0:
        Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
