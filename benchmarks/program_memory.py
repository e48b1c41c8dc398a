"""A rank's peak resident memory in each array program: compiled, and as an expert writes it.

    python -m benchmarks.program_memory

Each figure comes from a fresh job of two ranks that runs the program twice. It includes the libraries.
"""

import argparse
import resource
import subprocess
import sys

from tqdm import tqdm

from benchmarks.programs import PROGRAMS

FACTORS = (1, 10)
CONTENDERS = ("compiled", "by hand")


def measure(name: str, factor: int, contender: str) -> None:
    from benchmarks.timing import comm

    program = PROGRAMS[name].scaled(factor)
    if contender == "compiled":
        import shardwise as sw
        from benchmarks.with_shardwise import array_program

        trial = array_program(program, sw.compile)
    else:
        from benchmarks import by_hand

        trial = by_hand.array_program(program)
    for _ in range(2):
        trial.step()
    peak = comm.allreduce(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, max)
    if comm.rank == 0:
        print(peak)


def peak_mebibytes(name: str, factor: int, contender: str) -> float:
    launcher = [sys.executable, "-m", "shardwise", "run", "-n", "2", "-m", "benchmarks.program_memory"]
    output = subprocess.check_output([*launcher, "--measure", name, str(factor), contender], timeout=600)
    return int(output) / (1024**2 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    if given := parser.parse_args().measure:
        return measure(given[0], int(given[1]), given[2])
    print("| MiB a rank: compiled / by hand | at its size | with ten times the rows |\n| --- | ---: | ---: |")
    for name in tqdm(PROGRAMS, leave=False, disable=None):
        pairs = [[peak_mebibytes(name, factor, contender) for contender in CONTENDERS] for factor in FACTORS]
        cells = [f"{ours:,.0f} / {theirs:,.0f} = {ours / theirs:.2f}" for ours, theirs in pairs]
        tqdm.write(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
