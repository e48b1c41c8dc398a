"""Train CBOW word vectors on a data-parallel by vocabulary-parallel mesh.

shardwise run -n 4 -m shardwise.examples.word_vectors [TEXT_FILE]
"""

from __future__ import annotations

import argparse
import math
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

import shardwise as sw
from shardwise import Shard
from shardwise.examples.common import add_device_option, fail, positive, read_text, say

WINDOW = (-3, -2, -1, 1, 2, 3)
PROBES = ("integer", "list", "exception", "function", "left", "true")


def loss_of(
    context: list[sw.DistTensor], targets: sw.DistTensor, vectors: sw.DistTensor, output: sw.DistTensor
) -> sw.DistTensor:
    """Predict each word from the words around it. Nothing here knows how the tensors are split."""
    hidden = sw.add_n([sw.embedding(ids, vectors) for ids in context]) / len(context)
    return sw.cross_entropy(sw.matmul(hidden, output, trans_y=True), targets)


def encode(text: str, vocabulary_size: int) -> tuple[list[str], np.ndarray]:
    """The commonest words, and the text as their ids."""
    text = unicodedata.normalize("NFKC", text).lower()
    # Letters and their marks, which `\w` leaves out: many scripts write vowels with them.
    gaps = {ord(char): " " for char in set(text) if unicodedata.category(char)[0] not in "LM"}
    tokens = [token for token in text.translate(gaps).split() if len(token) > 1]
    words = [word for word, _ in Counter(tokens).most_common(vocabulary_size)]
    index = {word: number for number, word in enumerate(words)}
    return words, np.array([index[token] for token in tokens if token in index], np.int64)


def batches(
    ids: np.ndarray, size: int, rng: np.random.Generator
) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
    """Random windows of a text from which very common words are thinned, as word2vec does."""
    counts = np.bincount(ids)
    keep = np.sqrt(1.5 * counts.mean() / counts)[ids]
    while True:
        thinned = ids[rng.random(len(ids)) < keep]
        text = thinned if len(thinned) > size else ids
        for _ in range(len(text) // size + 1):
            centres = rng.integers(-WINDOW[0], len(text) - WINDOW[-1], size)
            yield [text[centres + offset] for offset in WINDOW], text[centres]


def peak_rate(lr: float, vocabulary_size: int, batch_size: int) -> float:
    """Few distinct words, or a small batch, mean a large gradient for each word, so the rate is lowered."""
    return lr * min(1, math.sqrt(vocabulary_size / 1500), batch_size / 512)


def show_neighbours(words: list[str], vectors: np.ndarray) -> None:
    unit = vectors - vectors.mean(axis=0)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True) + 1e-12
    probes = [word for word in PROBES if word in words]
    say("\nnearest words")
    for word in probes if len(probes) > 3 else words[len(words) // 20 :][:6]:
        nearest = np.argsort(-unit @ unit[words.index(word)])[1:6]
        say(f"  {word:<10} {', '.join(words[number] for number in nearest)}")


def save_vectors(path: Path, words: list[str], vectors: np.ndarray) -> None:
    lines = [f"{word} {' '.join(f'{x:.6g}' for x in row)}" for word, row in zip(words, vectors, strict=True)]
    try:
        path.write_text("\n".join([f"{len(words)} {vectors.shape[1]}", *lines, ""]), encoding="utf-8")
    except OSError as error:
        fail(f"cannot save to {path}: {error.strerror}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="word_vectors", description="Train CBOW word vectors.")
    parser.add_argument(
        "text_file", nargs="?", type=Path, help="UTF-8 text (default: Python's language reference)"
    )
    parser.add_argument("--steps", type=positive, default=1000)
    parser.add_argument("--batch", type=positive, default=512)
    parser.add_argument("--width", type=positive, default=48, help="the length of a vector")
    parser.add_argument(
        "--vocabulary", type=positive, default=1500, help="how many of the commonest words to keep"
    )
    parser.add_argument("--lr", type=float, default=30.0, help="the first step's learning rate")
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="write the vectors in word2vec's text format"
    )
    add_device_option(parser)
    options = parser.parse_args()
    if not options.lr > 0:
        parser.error(f"--lr must be above 0, but got {options.lr}")
    if options.save and (options.save.is_dir() or not options.save.parent.is_dir()):
        fail(f"cannot save to {options.save}: give a file name in a folder that exists")
    if options.save and options.text_file and options.save.resolve() == options.text_file.resolve():
        fail(f"saving to {options.save} would overwrite the text; choose another name")
    return options


def main() -> None:
    options = parse_options()
    words, ids = encode(read_text(options.text_file), options.vocabulary)
    if len(ids) <= len(WINDOW):
        fail(f"{options.text_file} has {len(ids)} words, but training needs at least {len(WINDOW) + 1}")

    ranks = sw.world_size()
    data_ranks = max(n for n in range(1, ranks + 1) if ranks % n == 0 and n * n <= ranks)
    mesh = sw.init_mesh((data_ranks, -1), ("dp", "vocab"))
    rng = np.random.default_rng(0)
    vectors, output = (
        sw.shard_tensor(table, mesh, {"vocab": Shard(0)}, requires_grad=True, device=options.device)
        for table in rng.normal(0, 0.1, (2, len(words), options.width)).astype(np.float32)
    )
    optimizer = sw.optim.SGD([vectors, output], lr=options.lr)
    say(f"{len(ids):,} words of text, {len(words):,} in the vocabulary, on {mesh}")

    def split(batch: np.ndarray) -> sw.DistTensor:
        return sw.shard_tensor(batch, mesh, {"dp": Shard(0)}, device=options.device)

    peak_lr = peak_rate(options.lr, len(words), options.batch)
    steps = tqdm(range(1, options.steps + 1), unit="step", disable=sw.rank() != 0, mininterval=0.5)
    for step, (context, targets) in zip(steps, batches(ids, options.batch, rng), strict=False):
        optimizer.lr = peak_lr * (1 - (step - 1) / options.steps)
        with sw.comm_log() as traffic:
            loss = loss_of([split(column) for column in context], split(targets), vectors, output)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if step in (1, options.steps) or step % max(1, options.steps // 10) == 0:
            say(f"step {step:>5}  loss {(value := float(loss)):.4f}")
            if not math.isfinite(value):
                fail(f"training diverged by step {step}; give a lower --lr than {options.lr:g}")

    say("\nlayouts")
    for name, tensor in {"ids": split(targets), "vectors": vectors, "output": output, "loss": loss}.items():
        say(f"  {name:<8} {tensor.shape!s:<11} {tensor.dist_attr}")
    say(f"\ntraffic of one step, on rank 0\n{traffic}")
    learned = vectors.numpy()
    show_neighbours(words, learned)
    if options.save and sw.rank() == 0:
        save_vectors(options.save, words, learned)
        say(f"\nsaved the vectors to {options.save}")


if __name__ == "__main__":
    main()
