"""Find groups in a table with outliers: robust scaling, principal components, k-means and group sums.

    shardwise run -n 4 --rank0-stdout -m shardwise.examples.table_analysis [TABLE.npy]

This is a plain NumPy script but for its import. The rows stay where they are, and only summaries are sent.
"""

import argparse
from collections.abc import Sequence

import shardwise.numpy as np

MOST_ITERATIONS = 50


def made_up_table(rows: int, columns: int, groups: int) -> np.ndarray:
    """Clouds of points, in columns of very different units, with one wild value in a thousand."""
    rng = np.random.default_rng(0)
    table = rng.standard_normal((rows, columns))
    table += rng.normal(0, 3, (groups, columns))[rng.integers(groups, size=rows)]
    table[rng.random(table.shape) < 0.001] *= 100
    return table * np.logspace(-2, 3, columns)


def robustly_scaled(table: np.ndarray) -> np.ndarray:
    low, middle, high = np.percentile(table, [25, 50, 75], axis=0)
    return np.clip((table - middle) / np.where(high > low, high - low, 1), -3, 3)


def principal_components(table: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's scores, and each component's share of the variance."""
    centred = table - table.mean(axis=0)
    variances, directions = np.linalg.eigh(centred.T @ centred)
    return centred @ directions[:, ::-1][:, :count], variances[::-1][:count] / variances.sum()


def group_sums(values: np.ndarray, labels: np.ndarray, groups: int) -> np.ndarray:
    return (labels[:, None] == np.arange(groups)).T.astype(values.dtype) @ values


def k_means(points: np.ndarray, groups: int) -> np.ndarray:
    """Each point's group. The first centres are drawn as in k-means++, with a chance by squared distance."""
    rng = np.random.default_rng(0)
    centres, distances = np.zeros((groups, points.shape[1])), np.ones(len(points))
    for number, centre in enumerate(centres):
        # The winner of a race of exponential clocks is such a draw.
        centre[:] = points[(distances / rng.exponential(size=len(points))).argmax()]
        to_centre = ((points - centre) ** 2).sum(axis=1)
        distances = np.minimum(distances, to_centre) if number else to_centre
    for _ in range(MOST_ITERATIONS):
        labels = ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)
        counts = np.bincount(labels, minlength=groups)
        before, centres = centres, group_sums(points, labels, groups) / np.maximum(counts, 1)[:, None]
        if np.allclose(centres, before):
            break
    return labels


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", nargs="?", help="a .npy file of numbers; without it, a table is made up")
    parser.add_argument("--rows", type=int, default=400_000, help="of the made-up table")
    parser.add_argument("--groups", type=int, default=5)
    options = parser.parse_args(arguments)
    if options.groups < 1 or options.rows < 2:
        parser.error("--groups is at least 1, and --rows at least 2")
    try:
        table = np.load(options.table) if options.table else made_up_table(options.rows, 16, options.groups)
    except (OSError, ValueError, EOFError) as error:
        parser.error(f"cannot read {options.table}: {error}")
    is_matrix = isinstance(table, np.ndarray) and table.ndim == 2 and table.dtype.kind in "iuf"
    if not is_matrix or not table.size or not np.isfinite(table).all():
        parser.error(f"{options.table} must hold one matrix of finite real numbers")

    table = np.asarray(table, float)
    scores, shares = principal_components(robustly_scaled(table), 4)
    labels = k_means(scores, options.groups)
    counts, sums = np.bincount(labels, minlength=options.groups), group_sums(table, labels, options.groups)
    print(f"{len(table):,} rows of {table.shape[1]} columns")
    print("shares of the variance:", shares.round(3))
    print("group       rows   sums of the first columns")
    for group in range(options.groups):
        print(f"{group:5} {counts[group]:10,}", *(f"{total:12.5g}" for total in sums[group, :4]))


if __name__ == "__main__":
    main()
