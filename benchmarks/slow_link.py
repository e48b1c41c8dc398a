"""Training steps on two hosts joined by 1 Gbit/s: `python -m benchmarks.slow_link`.

The hosts are network namespaces. "arithmetic" is the same step on each rank's own batch, with no transfer.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import report
from shardwise.comm.environment import THREAD_VARIABLES

ROOT = Path(__file__).parents[1]
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"]
PEERS = {"data parallel": "DistributedDataParallel", "fully sharded": "FSDP2"}
TARGETS = {"data parallel": 1.2, "fully sharded": 1.25}


def measure(pattern: str, optimizer: str, with_torch: bool) -> list[dict] | None:
    """None where the namespaces cannot be made."""
    variables = {**dict.fromkeys(THREAD_VARIABLES, "1"), "LINK_RATE": "1gbit", "PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        launch = [sys.executable, "-m", "shardwise", "run", "--hosts", "10.77.0.1:1,10.77.0.2:1"]
        job = ["-m", "benchmarks.slow_link_job", str(path), pattern, optimizer, *["torch"] * with_torch]
        done = subprocess.run(
            ["env", *ISOLATED, "sh", ROOT / "tests/launch/two_hosts.sh", *launch, *job],
            cwd=folder,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            text=True,
            timeout=900,
        )
        if "both hosts are up" not in done.stdout:
            return None
        done.check_returncode()
        return json.loads(path.read_text())


def table(pattern: str = "", optimizer: str = "AdamW", with_torch: bool = True) -> str:
    results = measure(pattern, optimizer, with_torch)
    if results is None:
        return "The slow link is skipped: it needs unshare, nsenter, ip, tc and the right to use them."
    report.check_values([result for result in results if result["contender"] not in PEERS.values()])
    # AdamW's first step is the gradient's sign, which torch's rounding flips where the gradient is near zero.
    report.check_values(results, tolerance=1e-2)
    seconds = {(result["work"], result["contender"]): result["seconds"] for result in results}
    lines = ["| over 1 Gbit/s | contender | step | times our arithmetic | target |", "| --- " * 5 + "|"]
    for (work, name), samples in seconds.items():
        ratio = np.median(np.divide(samples, seconds[work, "arithmetic"]))
        verdict = "met" if ratio <= TARGETS[work] else "**missed**"
        goal = f"{TARGETS[work]}: {verdict}" if name == "compiled" else ""
        lines.append(f"| {work} | {name} | {np.median(samples) * 1e3:.0f} ms | {ratio:.2f} | {goal} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.slow_link", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only works that match this expression")
    parser.add_argument("--optimizer", choices=("AdamW", "SGD"), default="AdamW")
    parser.add_argument("--no-torch", action="store_true")
    options = parser.parse_args()
    print(table(options.pattern, options.optimizer, not options.no_torch))
