"""Run every contender in turn on the same two cores, check that they agree, and print the comparison."""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tqdm import tqdm

from benchmarks import memory_scaling, report, slow_link
from benchmarks.contenders import CONTENDERS
from shardwise.comm.environment import THREAD_VARIABLES

PEERS = ("DTensor", "JAX")
# For these each contender also gets a job of its own, so that the job's peak memory is the contender's.
MODEL_WORKS = ("gpt2 fine-tune", "gpt2 generate")


def run(pattern: str, contenders: list[str]) -> list[dict]:
    environment = {**os.environ, **dict.fromkeys(THREAD_VARIABLES, "1")}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        launch = [sys.executable, "-m", "shardwise", "run", "-n", "2", "-m", "benchmarks.job"]
        subprocess.run([*launch, str(path), pattern, *contenders], env=environment, check=True, timeout=1800)
        return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="only works whose name matches this expression"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="which to include")
    parser.add_argument("--rounds", type=int, default=1, help="how often the job runs")
    parser.add_argument("--chart", type=Path, help="also draw the comparison into this image file")
    parser.add_argument("--samples", type=Path, help="also write every sample into this JSON file")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    contenders = [name for name in CONTENDERS if name in options.peers or name not in PEERS]
    results = [result for _ in range(options.rounds) for result in run(options.pattern, contenders)]
    models = [work for work in MODEL_WORKS if re.search(options.pattern, work)]
    lone_jobs = list(itertools.product(models, ("shardwise", *options.peers)))
    peaks = {(work, name): run(work, [name])[0]["peak_bytes"] for work, name in tqdm(lone_jobs, "memory")}
    if not results and not re.search(options.pattern, "slow link"):
        sys.exit(f"no work matches {options.pattern!r}")
    if options.samples:
        options.samples.write_text(json.dumps(results))
    report.check_values(results)
    print(report.tables(results, peaks))
    if measured := [work for work in memory_scaling.DROP_IN if re.search(options.pattern, work)]:
        print()
        memory_scaling.print_table(measured)
    if re.search(options.pattern, "slow link"):
        print(f"\n{slow_link.table(with_torch='DTensor' in options.peers)}")
    if options.chart:
        report.draw(results, options.chart)


if __name__ == "__main__":
    main()
