import re
import sys

import numpy as np
import pytest

import shardwise as sw
from shardwise.examples import word_vectors
from shardwise.examples.common import read_text

TEXT = "the cat sat on the mat. A dog lay by the café door, and the cat saw the dog!\n" * 30


@pytest.fixture
def train(monkeypatch):
    """Run the example; what it printed (on rank 0)."""

    def run(*arguments):
        said = []
        monkeypatch.setattr(sys, "argv", ["word_vectors", *map(str, arguments)])
        monkeypatch.setattr(word_vectors, "say", said.append)
        word_vectors.main()
        return "\n".join(said)

    return run


def losses(output):
    return np.array(re.findall(r"step +\d+ +loss (\S+)", output), float)


def losses_in_plain_numpy(steps, batch, width, vocabulary):
    words, ids = word_vectors.encode(read_text(None), vocabulary)
    rng, curve = np.random.default_rng(0), []
    vectors, output = rng.normal(0, 0.1, (2, len(words), width))
    for step, (context, targets) in zip(range(steps), word_vectors.batches(ids, batch, rng), strict=False):
        hidden = vectors[context].mean(0)
        odds = np.exp(hidden @ output.T)
        errors = odds / odds.sum(1, keepdims=True)
        curve.append(-np.log(errors[np.arange(batch), targets]).mean())
        errors[np.arange(batch), targets] -= 1
        errors *= word_vectors.peak_rate(30, len(words), batch) * (1 - step / steps) / batch
        np.subtract.at(vectors, np.array(context), errors @ output / len(context))
        output -= errors.T @ hidden
    return curve


@pytest.mark.ranks(1, 2, 3, 4, 6)
def test_the_loss_curve_is_that_of_plain_numpy_on_any_number_of_ranks(train):
    output = train("--steps", 10, "--batch", 511, "--width", 16, "--vocabulary", 701)
    np.testing.assert_allclose(losses(output), losses_in_plain_numpy(10, 511, 16, 701), atol=2e-4)
    assert "vocab: Shard(0)" in output
    assert ("all_reduce" in output) == (sw.world_size() > 1)
    assert "all_gather" not in output


@pytest.mark.slow
def test_it_learns_which_words_are_alike(train, tmp_path):
    rng = np.random.default_rng(0)
    kinds = [("cat", "dog"), ("eats", "likes"), ("fresh", "cold"), ("fish", "meat"), ("every", "each")]
    (tmp_path / "text").write_text(" ".join(rng.choice(kind) for kind in kinds * 300))
    curve = losses(train(tmp_path / "text", "--steps", 300, "--batch", 128, "--save", tmp_path / "saved"))
    assert curve[-1] < curve[0] - 0.3
    header, *lines = (line.split() for line in (tmp_path / "saved").read_text().splitlines())
    assert header == ["10", "48"]
    vectors = {word: np.array(numbers, float) for word, *numbers in lines}
    for word, alike in kinds:
        others = [other for other in vectors if other != word]
        assert max(others, key=lambda other: vectors[word] @ vectors[other]) == alike


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "text", ["one two three four five six seven", "echo " * 9], ids=["short", "one word"]
)
def test_texts_that_leave_ranks_without_rows(train, tmp_path, text):
    path = tmp_path / f"text{sw.rank()}"
    path.write_text(text)
    curve = losses(train(path, "--steps", 5, "--batch", 1, "--save", tmp_path / f"saved{sw.rank()}"))
    assert len(curve) == 5
    assert np.isfinite(curve).all()
    assert (tmp_path / f"saved{sw.rank()}").exists() == (sw.rank() == 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved",
    [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode(), TEXT.replace("é", "e\u0301").encode()],
    ids=["byte order mark", "windows line ends", "decomposed accents"],
)
def test_a_file_as_editors_save_it_gives_the_same_result(train, tmp_path, saved):
    (tmp_path / "clean").write_bytes(TEXT.encode())
    (tmp_path / "other").write_bytes(saved)
    for name in ("clean", "other"):
        train(tmp_path / name, "--steps", 2, "--save", tmp_path / f"{name}.vec")
    assert (tmp_path / "other.vec").read_bytes() == (tmp_path / "clean.vec").read_bytes()
    assert "café".encode() in (tmp_path / "clean.vec").read_bytes()


def test_words_keep_their_combining_marks():
    assert word_vectors.encode("हिन्दी भाषा, Straße x_1 it's", 9)[0] == ["हिन्दी", "भाषा", "straße", "it"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"too few words", "3 words"),
        (b"1 2 3 4 5 6 7 8", "0 words"),
        (TEXT.encode("latin-1"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(train, tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=f"bad.txt.*{message}"):
        train(tmp_path / "bad.txt")


def test_saving_is_checked_before_training_and_never_replaces_the_text(train, tmp_path):
    text = tmp_path / "text"
    text.write_text("some words")
    for target, message in [
        (text, "overwrite"),
        (tmp_path, "file name"),
        (tmp_path / "no" / "file", "folder"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train(text, "--save", target)
    assert text.read_text() == "some words"


@pytest.mark.slow
def test_a_rate_that_diverges_is_reported_and_saves_nothing(train, tmp_path):
    with pytest.raises(SystemExit, match="lower --lr"), np.errstate(all="ignore"):
        train("--steps", 20, "--batch", 32, "--lr", 1e12, "--save", tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
