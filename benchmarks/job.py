"""One MPI job of the benchmark. Its arguments: a file for the samples, a pattern for works, contenders."""

import importlib
import json
import re
import sys
from pathlib import Path

from benchmarks.timing import Contender, Trial, comm, race

# Each contender's module and table.
CONTENDERS = {
    "shardwise": ("with_shardwise", "EAGER"),
    "compiled": ("with_shardwise", "COMPILED"),
    "unfused": ("with_shardwise", "UNFUSED"),
    "DTensor": ("with_dtensor", "DTENSOR"),
    "JAX": ("with_jax", "JAX"),
    "by hand": ("by_hand", "BY_HAND"),
    "floor": ("by_hand", "FLOOR"),
    "one rank": ("with_shardwise", "ONE_RANK"),
    "one rank's floor": ("by_hand", "BLOCK_FLOOR"),
    "NumPy": ("with_shardwise", "NUMPY"),
}


def contender(name: str) -> Contender:
    module, table = CONTENDERS[name]
    return getattr(importlib.import_module(f"benchmarks.{module}"), table)


def prepared(name: str, work: str) -> Trial:
    if name != "JAX":
        return contender(name)[work]()
    return (Trial(lambda: None) if comm.rank else contender(name)[work]())._replace(alone=True)


def main() -> None:
    path, pattern, *names = sys.argv[1:]
    results = []
    for work in dict.fromkeys(work for name in names for work in contender(name)):
        if re.search(pattern, work):
            results += race(work, {name: prepared(name, work) for name in names if work in contender(name)})
    if comm.rank == 0:
        Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
