"""A rank's peak memory against the size of its shard, at one size and at ten times that size.

    python -m benchmarks.memory_scaling

Each figure comes from a fresh job: the growth of the busiest rank's peak resident memory, input included,
after a warm-up on a tiny input has loaded all libraries.
"""

import argparse
import itertools
import resource
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

import shardwise as sw
import shardwise.numpy as np
from shardwise.examples.conjugate_gradient import solve
from shardwise.examples.randomized_svd import randomized_svd

MIB = 1024**2
COLUMNS = 512
SIZE = 48
BY_ROWS, BY_COLUMNS = [sw.Shard(0)], [sw.Shard(1)]


def save_and_load(x: sw.DistTensor, folder: Path) -> None:
    sw.save(folder / "checkpoint", {"x": x})
    sw.load(folder / "checkpoint", x.mesh, {"x": BY_COLUMNS})


WORKS = {
    "conjugate gradient": lambda x, _: solve(x, max_iterations=3),
    "randomized SVD": lambda x, _: randomized_svd(x, 10),
    "reshard rows to columns": lambda x, _: x.reshard(BY_COLUMNS),
    "save": lambda x, folder: sw.save(folder / "checkpoint", {"x": x}),
    "save, then load by columns": save_and_load,
    "save_npy": lambda x, folder: sw.save_npy(folder / "x.npy", x),
}


def heat(shape: tuple[int, int], _: Path) -> None:
    u = np.fromfunction(lambda i, j: i * j, shape)
    inner = u[1:-1, 1:-1]
    inner += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner)
    str(u)


def through_a_file(shape: tuple[int, int], folder: Path) -> None:
    np.save(folder / "x.npy", np.ones(shape))
    np.load(folder / "x.npy")


# These make their own input, of the shape given.
DROP_IN = {
    "drop-in zeros": lambda shape, _: np.zeros(shape),
    "drop-in meshgrid (two arrays)": lambda shape, _: np.meshgrid(
        *(np.linspace(0, 1, n) for n in shape[::-1])
    ),
    "drop-in random normal": lambda shape, _: np.random.default_rng(0).normal(size=shape),
    "drop-in save, then load": through_a_file,
    "drop-in heat step and print": heat,
}


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(work: str, mebibytes: int, folder: Path) -> None:
    """On the ranks of a job. Rank 0 prints the bytes."""
    mesh, rng = sw.init_mesh(), sw.random.default_rng(0)

    def run_on(rows: int) -> None:
        if work in DROP_IN:
            DROP_IN[work]((rows, COLUMNS), folder)
        else:
            WORKS[work](rng.normal((rows, COLUMNS), mesh, BY_ROWS), folder)

    run_on(256)
    sw.release_memory()
    before = peak_bytes()
    run_on(mebibytes * MIB // (8 * COLUMNS))
    busiest = sw.from_local(peak_bytes() - before, mesh, [sw.Partial("max")], shape=()).item()
    if sw.rank() == 0:
        print(busiest)


def run(work: str, mebibytes: int, ranks: int) -> float:
    launcher = [sys.executable, "-m", "shardwise", "run", "-n", str(ranks), "-m", "benchmarks.memory_scaling"]
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, "--size", str(mebibytes), "--measure", work, folder]
        return int(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=600).stdout) / MIB


def print_table(works: list[str], smaller: int = SIZE, rank_counts: Sequence[int] = (2,)) -> None:
    cases = list(itertools.product((smaller, 10 * smaller), rank_counts))
    print("Peak MiB on a rank, and in brackets as a multiple of its shard.\n")
    print("| work |", " | ".join(f"{size} MiB, {ranks} ranks" for size, ranks in cases), "|")
    print("| --- |" + " ---: |" * len(cases))
    for work in tqdm(works, leave=False, disable=None):
        cells = [f"{(peak := run(work, *case)):.0f} ({peak * case[1] / case[0]:.1f})" for case in cases]
        tqdm.write(f"| {work} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=SIZE, help="MiB of the smaller input")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure[0], options.size, Path(options.measure[1]))

    print_table([*WORKS, *DROP_IN], options.size, options.ranks)


if __name__ == "__main__":
    main()
