"""From samples to Markdown tables and a chart."""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import works

COLUMNS = ("shardwise", "compiled", "DTensor", "JAX", "by hand", "floor")
LARGE_RESHARDS = "reshard 1.5 and 64 MiB"
LAYERS = "mlp and block"

# Work, contender, peer, and the largest ratio of their times that meets the target.
TARGETS = [
    *((work, "shardwise", "DTensor", 0.3) for work in ("add 8x8", "matmul 8x8")),
    ("reshard 4 KiB", "shardwise", "JAX", 0.5),
    *((LARGE_RESHARDS, "shardwise", *goal) for goal in (("by hand", 0.7), ("JAX", 0.5), ("DTensor", 0.125))),
    *((LAYERS, "shardwise", *goal) for goal in (("floor", 1.12), ("DTensor", 0.8), ("JAX", 0.85))),
    (LAYERS, "compiled", "shardwise", 1),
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
    *((work, "shardwise", "by hand", 1.1) for work in works.each_grid(print)),
    *((f"large {work}", "one rank", "NumPy", 1.05) for work in ("elementwise", "sum", "matmul")),
    ("block", "shardwise", "one rank", 1 / 1.8),
    ("block", "floor", "one rank's floor", None),
]


def check_values(results: list[dict]) -> None:
    first: dict[str, dict] = {}
    for result in (result for result in results if result["values"]):
        reference = first.setdefault(result["work"], result)
        if not np.allclose(result["values"], reference["values"], rtol=0, atol=1e-3 * reference["values"][0]):
            sys.exit(
                f"{result['work']}: {result['contender']} computes {result['values']}, "
                f"but {reference['contender']} computes {reference['values']}"
            )


def _samples(results: list[dict]) -> dict[tuple[str, str], list[float]]:
    samples = defaultdict(list)
    for result in results:
        samples[result["work"], result["contender"]] += result["seconds"]
    return samples


def _medians(results: list[dict]) -> dict[tuple[str, str], float]:
    """With the geometric means that the targets speak of."""
    medians = {key: float(np.median(seconds)) for key, seconds in _samples(results).items()}
    names = works.each_reshard(print)
    groups = {f"reshard {size}": [name for name in names if size in name] for size in works.RESHARD_SHAPES}
    groups |= {LARGE_RESHARDS: ["reshard 1.5 MiB", "reshard 64 MiB"], LAYERS: ["mlp", "block"]}
    for group, members in groups.items():
        for contender in COLUMNS:
            if all((member, contender) in medians for member in members):
                medians[group, contender] = geometric_mean(medians[member, contender] for member in members)
    return medians


def _time(seconds: float) -> str:
    value, unit = (seconds * 1e6, "µs") if seconds < 0.999e-3 else (seconds * 1e3, "ms")
    return f"{value:.3g} {unit}" if value < 999 else f"{value:,.0f} {unit}"


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def tables(results: list[dict], peaks: dict[tuple[str, str], int]) -> str:
    samples, medians = _samples(results), _medians(results)

    def cell(work: str, contender: str) -> str:
        if (work, contender) not in samples:
            return ""
        low, middle, high = np.percentile(samples[work, contender], [25, 50, 75])
        return f"{_time(middle)} ±{(high - low) / middle / 2:.0%}"

    names = dict.fromkeys(work for work, contender in samples if contender in COLUMNS)
    times = [[work, *(cell(work, contender) for contender in COLUMNS)] for work in names]
    ratios = []
    for work, ours, peer, limit in TARGETS:
        if (work, ours) in medians and (work, peer) in medians:
            ratio = medians[work, ours] / medians[work, peer]
            goal = [f"{limit:.3g}", "met" if ratio <= limit else "**missed**"] if limit else ["", ""]
            ratios.append([work, f"{ours} / {peer}", f"{ratio:.3f}", *goal])
    models = []
    for work, tokens in (
        ("gpt2 fine-tune", works.BATCH * works.SEQUENCE),
        ("gpt2 generate", works.NEW_TOKENS),
    ):
        for contender in (name for of, name in peaks if of == work):
            # JAX's one process holds both devices.
            per_rank = peaks[work, contender] / 2**20 / (2 if contender == "JAX" else 1)
            models.append(
                [work, contender, f"{tokens / medians[work, contender]:.0f}", f"{per_rank:,.0f} MiB"]
            )
    found = [
        (["work", *COLUMNS], times),
        (["work", "times compared", "ratio", "target", ""], ratios),
        (["work", "contender", "tokens a second", "peak memory a rank"], models),
    ]
    return "\n\n".join(_markdown(header, rows) for header, rows in found if rows)


def draw(results: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    medians = _medians(results)
    shown = [w for w, c in medians if c == "shardwise" and ">" not in w and w not in (LARGE_RESHARDS, LAYERS)]
    figure = Figure(figsize=(7.5, 0.34 * len(shown) + 1.2), layout="constrained")
    axes = figure.subplots()
    for peer, marker in {"DTensor": "o", "JAX": "s", "by hand": "^", "floor": "x"}.items():
        rows = [row for row, work in enumerate(shown) if (work, peer) in medians]
        ratios = [medians[shown[row], peer] / medians[shown[row], "shardwise"] for row in rows]
        axes.scatter(ratios, rows, marker=marker, label=peer, zorder=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        xscale="log", xlabel="time as a multiple of shardwise's (right of the line: shardwise is faster)"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(shown)), shown)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
