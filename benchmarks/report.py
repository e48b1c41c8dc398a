"""From samples to Markdown tables and a chart."""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import works
from benchmarks.programs import PROGRAMS

COLUMNS = ("shardwise", "compiled", "DTensor", "JAX", "by hand", "floor", "NumPy")
LARGE_RESHARDS = "reshard 1.5 and 64 MiB"
LAYERS = "mlp and block"
DROP_IN = ("elementwise", "stencil", "compiled stencil", "statistics", "matmul", "conjugate gradient")
PROGRAM_SETS = {
    "large stencils": ["Jacobi", "Gray-Scott", "conjugate gradients 1024²"],
    "broadcasts": ["haversine", "k-means", "gravity"],
    "heat and shallow water": ["3-D heat", "shallow water"],
}

Samples = dict[tuple[str, str], list[float]]

# Work, contender, peer, and the largest ratio of their times that meets the target.
TARGETS = [
    *((work, "compiled", "by hand", 1.5) for work in ("large stencils", "heat and shallow water")),
    ("conjugate gradients 192²", "compiled", "by hand", 3),
    *((work, "compiled", "by hand", 2.5) for work in ("broadcasts", "Black-Scholes")),
    *((work, "compiled", "JAX", 0.35) for work in PROGRAM_SETS),
    *((work, "shardwise", "DTensor", 0.3) for work in ("add 8x8", "matmul 8x8")),
    *(("reshard 4 KiB", ours, "JAX", 0.5) for ours in ("shardwise", "with from_local")),
    *((LARGE_RESHARDS, "shardwise", *goal) for goal in (("by hand", 0.7), ("JAX", 0.5), ("DTensor", 0.125))),
    *((LAYERS, "shardwise", *goal) for goal in (("floor", 1.12), ("DTensor", 0.8), ("JAX", 0.85))),
    *((LAYERS, "compiled", *goal) for goal in (("shardwise", 1), ("floor", 1.08), ("DTensor", 0.85))),
    *(
        (work, "shardwise", peer, 1)
        for work in (
            "look up",
            "data-parallel AdamW",
            "add_n",
            "accumulate",
            "gpt2 fine-tune",
            "gpt2 generate",
        )
        for peer in ("DTensor", "JAX")
    ),
    ("accumulate", "shardwise", "unfused", 1),
    *((f"drop-in {work}", "shardwise.numpy", "DistTensor", 1.1) for work in DROP_IN),
    *((f"large {work}", "one rank", "NumPy", 1.15) for work in ("elementwise", "sum", "matmul")),
    ("sort", "shardwise", "NumPy", 0.8),
    *(("bag step", "shardwise", *goal) for goal in (("by hand", 1.3), ("DTensor", 1))),
    ("scaling", "shardwise", "one rank", 1 / 1.8),
    ("scaling", "floor", "one rank's floor", None),
    ("scaling", "shardwise", "floor", None),
]


def check_values(results: list[dict], tolerance: float = 1e-3) -> None:
    first: dict[str, dict] = {}
    for result in (result for result in results if result["values"]):
        reference = first.setdefault(result["work"], result)
        allowed = tolerance * reference["values"][0]
        if not np.allclose(result["values"], reference["values"], rtol=0, atol=allowed):
            sys.exit(
                f"{result['work']}: {result['contender']} computes {result['values']}, "
                f"but {reference['contender']} computes {reference['values']}"
            )


def _samples(results: list[dict]) -> Samples:
    samples = defaultdict(list)
    for result in results:
        samples[result["work"], result["contender"]] += result["seconds"]
    return samples


def _groups() -> dict[str, list[str]]:
    """The works of each geometric mean that a target speaks of."""
    names = works.each_reshard(print)
    groups = {f"reshard {size}": [name for name in names if size in name] for size in works.RESHARD_SHAPES}
    large = groups["reshard 1.5 MiB"] + groups["reshard 64 MiB"]
    return {**groups, **PROGRAM_SETS, LARGE_RESHARDS: large, LAYERS: ["mlp", "block"]}


def ratio(samples: Samples, work: str, ours: str, peer: str) -> float | None:
    """The median over the rounds, whose two samples met the machine at much the same speed."""
    members = _groups().get(work, [work])
    if not all((member, name) in samples for member in members for name in (ours, peer)):
        return None
    return geometric_mean(np.median(np.divide(samples[m, ours], samples[m, peer])) for m in members)


def _time(seconds: float) -> str:
    value, unit = (seconds * 1e6, "µs") if seconds < 0.999e-3 else (seconds * 1e3, "ms")
    return f"{value:.3g} {unit}" if value < 999 else f"{value:,.0f} {unit}"


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def tables(results: list[dict], peaks: dict[tuple[str, str], int]) -> str:
    samples = _samples(results)

    def cell(work: str, contender: str) -> str:
        if (work, contender) not in samples:
            return ""
        low, middle, high = np.percentile(samples[work, contender], [25, 50, 75])
        return f"{_time(middle)} ±{(high - low) / middle / 2:.0%}"

    names = dict.fromkeys(work for work, contender in samples if contender == "shardwise")
    times = [[work, *(cell(work, contender) for contender in COLUMNS)] for work in names]
    ratios = []
    for work, ours, peer, limit in TARGETS:
        if found := ratio(samples, work, ours, peer):
            goal = [f"{limit:.3g}", "met" if found <= limit else "**missed**"] if limit else ["", ""]
            ratios.append([work, f"{ours} / {peer}", f"{found:.3f}", *goal])
    models = []
    for work, tokens in (
        ("gpt2 fine-tune", works.BATCH * works.SEQUENCE),
        ("gpt2 generate", works.NEW_TOKENS),
    ):
        for contender in (name for of, name in peaks if of == work):
            # JAX's one process holds both devices.
            per_rank = peaks[work, contender] / 2**20 / (2 if contender == "JAX" else 1)
            speed = tokens / np.median(samples[work, contender])
            models.append([work, contender, f"{speed:.0f}", f"{per_rank:,.0f} MiB"])
    parts = [
        (["work", *COLUMNS], times),
        (["work", "times compared", "ratio", "target", ""], ratios),
        (["work", "contender", "tokens a second", "peak memory a rank"], models),
    ]
    return "\n\n".join(_markdown(header, rows) for header, rows in parts if rows)


def draw(results: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    samples = _samples(results)
    names = (work.rpartition(" ")[0] if ">" in work else work for work, by in samples if by == "shardwise")
    shown = list(dict.fromkeys(names))
    figure = Figure(figsize=(7.5, 0.34 * len(shown) + 1.2), layout="constrained")
    axes = figure.subplots()
    for peer, marker in {"DTensor": "o", "JAX": "s", "by hand": "^", "floor": "x", "NumPy": "+"}.items():
        ratios = [
            ratio(samples, w, peer, "compiled" if w in PROGRAMS else "shardwise") or np.nan for w in shown
        ]
        axes.scatter(ratios, range(len(shown)), marker=marker, label=peer, zorder=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        xscale="log", xlabel="time as a multiple of shardwise's (right of the line: shardwise is faster)"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(shown)), shown)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)
