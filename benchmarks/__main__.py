"""Run every contender in turn on the same two cores, check that they agree, and print the comparison."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tqdm import tqdm

from benchmarks import report
from shardwise.comm.environment import THREAD_VARIABLES

# A job's module and its number of ranks. JAX drives both cores from one process.
JOBS = {
    "shardwise": ("with_shardwise", 2),
    "DTensor": ("with_dtensor", 2),
    "JAX": ("with_jax", None),
    "one-rank": ("with_shardwise", 1),
}
# These get jobs of their own, so that a job's peak memory is theirs.
MODEL_WORKS = ("gpt2 fine-tune", "gpt2 generate")


def run(job: str, pattern: str) -> list[dict]:
    module, ranks = JOBS[job]
    launcher = [sys.executable, *(["-m", "shardwise", "run", "-n", str(ranks)] if ranks else [])]
    environment = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
    environment.update(dict.fromkeys(THREAD_VARIABLES if ranks else (), "1"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        command = [*launcher, "-m", f"benchmarks.{module}", pattern, str(path)]
        subprocess.run(command, env=environment, check=True, timeout=900)
        return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="only works whose name matches this expression"
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=2, help="how often each job runs")
    parser.add_argument("--chart", type=Path, help="also draw the comparison into this image file")
    parser.add_argument("--samples", type=Path, help="also write every sample into this JSON file")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    models = [work for work in MODEL_WORKS if re.search(options.pattern, work)]
    runs = [(job, f"^(?!gpt2).*(?:{options.pattern})") for job in options.jobs]
    runs += [(job, work) for work in models for job in options.jobs if job != "one-rank"]
    results = [
        result for entry in tqdm(runs * options.rounds, unit="job", disable=None) for result in run(*entry)
    ]
    if not results:
        sys.exit(f"no work matches {options.pattern!r}")
    if options.samples:
        options.samples.write_text(json.dumps(results))
    report.check_values(results)
    print(report.tables(results))
    if options.chart:
        report.draw(results, options.chart)


if __name__ == "__main__":
    main()
