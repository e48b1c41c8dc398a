"""Train a recommender whose tables are split by rows: no rank ever holds a whole one.

shardwise run -n 4 -m shardwise.examples.recommender

The clicks are made up. Each item has a genre, and each user clicks mostly within one, on popular items more
than on others. The model sees only ids: it scores an item by the mean vector of what the user clicked before.
"""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
from tqdm import tqdm

import shardwise as sw
from shardwise import Shard
from shardwise.examples.common import add_device_option, fail, positive, say

GENRES, LOYALTY, SHOWN = 16, 0.9, 5


def clicks(genres: np.ndarray, count: int, items: int, rng: np.random.Generator) -> np.ndarray:
    """So many items for each user, given their genres. An item's genre is its id modulo GENRES."""
    shape, per_genre = (len(genres), count), items // GENRES
    chosen = np.where(rng.random(shape) < LOYALTY, genres[:, None], rng.integers(0, GENRES, shape))
    # Popularity follows Zipf's law, and a large prime scatters the popular items over the table.
    return (rng.zipf(1.3, shape) - 1) % per_genre * 1_000_003 % per_genre * GENRES + chosen


class Recommender(sw.nn.Module):
    def __init__(self, items: int, width: int, mesh: sw.ProcessMesh, device: str) -> None:
        rng = sw.random.default_rng(0)
        self.clicked, self.offered = (
            rng.uniform(-0.05, 0.05, (items, width), mesh, [Shard(0)], dtype=np.float32, device=device)
            for _ in range(2)
        )
        self.clicked.requires_grad = self.offered.requires_grad = True

    def taste(self, history: Any) -> sw.DistTensor:
        return sw.embedding_bag(history, self.clicked, "mean", sparse=True)

    def forward(self, history: Any, candidates: Any) -> sw.DistTensor:
        """A score for each candidate of each user."""
        return (sw.embedding(candidates, self.offered, sparse=True) * self.taste(history)[:, None]).sum(-1)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="recommender", description="Train a recommender on made-up clicks.")
    parser.add_argument("--items", type=positive, default=1_000_000, help="the rows of each table")
    parser.add_argument("--width", type=positive, default=32, help="the length of a vector")
    parser.add_argument("--history", type=positive, default=50, help="how many earlier clicks a user has")
    parser.add_argument("--batch", type=positive, default=512)
    parser.add_argument("--steps", type=positive, default=200)
    add_device_option(parser)
    options = parser.parse_args()
    if options.items < GENRES:
        fail(f"--items must be at least {GENRES}, one for each genre")
    return options


def main() -> None:
    options, mesh = parse_options(), sw.init_mesh()
    model = Recommender(options.items, options.width, mesh, options.device)
    optimizer = sw.optim.AdamW(model.parameters(), 0.02, weight_decay=0)
    total = 2 * model.clicked.nbytes / 2**20
    say(
        f"two tables of {options.items:,} rows take {total:,.1f} MiB; a rank holds {total / mesh.size():,.1f}"
    )

    # Each rank makes up only its own users.
    rng, users = np.random.default_rng(sw.rank()), sw.arange(options.batch, mesh, [Shard(0)])
    count = len(range(options.batch)[users.local_slices[0]])  # type: ignore[index]

    def batch(block: np.ndarray) -> sw.DistTensor:
        shape = (options.batch, *block.shape[1:])
        return sw.from_local(block, mesh, [Shard(0)], shape=shape).to(options.device)

    # The first candidate is the next click. The others are clicks of other users.
    labels = batch(np.zeros(count, np.int64))
    for step in tqdm(range(1, options.steps + 1), unit="step", disable=sw.rank() != 0, mininterval=0.5):
        own = clicks(rng.integers(0, GENRES, count), options.history + 1, options.items, rng)
        others = clicks(rng.integers(0, GENRES, 7 * count), 1, options.items, rng).reshape(count, 7)
        with sw.comm_log() as traffic:
            scores = model(batch(own[:, 1:]), batch(np.hstack([own[:, :1], others])))
            loss = sw.cross_entropy(scores, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if step in (1, options.steps) or step % max(1, options.steps // 10) == 0:
            hits = float((scores.argmax(axis=1) == 0).mean())
            say(f"step {step:>5}  loss {float(loss):.3f}  next click ranked first of 8: {hits:.0%}")
    say(f"\ntraffic of one step, on rank 0\n{traffic}")

    # Every rank scores its own rows, and offers only its best.
    with sw.no_grad():
        fans = clicks(np.arange(3), options.history, options.items, np.random.default_rng(0))
        best = sw.topk(model.taste(fans) @ model.offered.T, SHOWN)[1].numpy()
    say(f"\nthe best {SHOWN} of all items, as id (genre)")
    for genre, items in enumerate(best):
        say(f"  for a fan of genre {genre}: {', '.join(f'{item} ({item % GENRES})' for item in items)}")


if __name__ == "__main__":
    main()
