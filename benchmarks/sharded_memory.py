"""Memory a rank while fine-tuning a model of distilgpt2's size, as the ranks grow in number.

    python -m benchmarks.sharded_memory [--ranks 1 2 3 4]

The weights are random, so nothing is downloaded. Prints a Markdown table, in MiB, of the fullest rank.
"""

import argparse
import resource
import subprocess
import sys

import numpy as np

import shardwise as sw
from shardwise.examples.gpt2 import GPT2
from shardwise.examples.language import Config, spread, train_step

CONFIG = Config(vocabulary=50257, width=768, layers=6, heads=12, hidden=3072, context=1024)
LENGTH = 16


def measure(fully_sharded: bool) -> None:
    """Runs on every rank, each with one sequence."""
    mesh = sw.init_mesh(dim_names=("dp",))
    with sw.nn.unfilled():
        model = GPT2(CONFIG, mesh)
    sw.nn.initialize(spread(model, fully_sharded=fully_sharded), sw.random.default_rng(0))
    optimizer = sw.optim.AdamW(model.parameters())
    for step in range(2):
        tokens = np.random.default_rng(step).integers(CONFIG.vocabulary, size=(mesh.size(), LENGTH + 1))
        train_step(model, optimizer, tokens)
    state = [tensor for group in optimizer.state_dict()["state"].values() for tensor in group.values()]
    held = [sum(tensor.local.nbytes for tensor in tensors) for tensors in (model.parameters(), state)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    sizes = sw.from_local(np.array([[*held, peak]]), mesh, [sw.Shard(0)]).max(axis=0).numpy() / 2**20
    if sw.rank() == 0:
        layout = "fully sharded" if fully_sharded else "replicated"
        print(f"| {layout} | {mesh.size()} | {' | '.join(f'{size:,.0f}' for size in sizes)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--measure", choices=("replicated", "sharded"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure == "sharded")
        return
    print(
        "| weights | ranks | parameters | AdamW state | peak of the process |\n" + "| --- " * 5 + "|",
        flush=True,
    )
    for layout, ranks in [
        *(("sharded", ranks) for ranks in options.ranks),
        ("replicated", max(options.ranks)),
    ]:
        launch = [sys.executable, "-m", "shardwise", "run", "-n", str(ranks)]
        subprocess.run([*launch, "-m", "benchmarks.sharded_memory", "--measure", layout], check=True)


if __name__ == "__main__":
    main()
