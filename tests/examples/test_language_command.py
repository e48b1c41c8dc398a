"""The command line of the language-model examples, on a tiny model in a folder."""

import json
import re
import sys

import pytest

from shardwise.examples.gpt2 import GPT2
from shardwise.examples.language.command import main
from tests.examples.reference_decoder import publish

pytest.importorskip("tokenizers")

WORDS = [f"w{index}" for index in range(23)]
TRAIN = ["finetune", "text.txt", "--length", "6", "--lr", "0.03"]


def write_tiny_model(folder):
    publish("gpt2", folder)
    model = {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(WORDS)}, "unk_token": "w0"}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": model,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "text.txt").write_text("\r\n".join(["w1 w2 w3"] * 20), encoding="utf-8-sig")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_tiny_model(tmp_path)

    def run(command, *arguments):
        monkeypatch.setattr(sys, "argv", ["gpt2", command, "--model", str(tmp_path), *arguments])
        main(GPT2, None)
        return capsys.readouterr().out

    return run


@pytest.mark.slow
def test_a_resumed_run_has_the_same_curve_and_generates_what_it_learned(run):
    whole = run(*TRAIN, "--steps", "30")
    halves = run(*TRAIN, "--steps", "7", "--checkpoint", "run")
    halves += run(*TRAIN, "--steps", "30", "--checkpoint", "run")
    assert "resuming from step 7" in halves
    curves = [re.findall(r"step +\d+  loss .*", output) for output in (whole, halves)]
    assert curves[0] == curves[1] and len(curves[0]) == 30
    assert run("generate", "w2", "--tokens", "4", "--checkpoint", "run") == "w2 w3 w1 w2 w3\n"
    run("export", "run", "tuned")
    assert run("generate", "w2", "--tokens", "4", "--model", "tuned") == "w2 w3 w1 w2 w3\n"
    assert "another batch" in run(*TRAIN, "--steps", "30", "--batch", "2", "--checkpoint", "run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", ""], "at least one"),
        (["generate", "w1", "--tokens", "16"], "16 in all"),
        (["generate", "w1", "--chat"], "ChatML"),
        (["generate", "w1", "--tp", "2"], "must divide"),
        (["generate", "w1", "--checkpoint", "nowhere"], "no such file"),
        (["export", "run", "."], "exists already"),
        (["finetune", "text.txt"], "60 tokens, too few"),
        (["finetune", "text.txt", "--length", "17"], "at most 16"),
        ([*TRAIN, "--micro-batches", "3"], "equal micro-batches"),
        ([*TRAIN, "--cp", "2"], "--cp 2 must divide"),
        ([*TRAIN, "--sequence-parallel"], "--tp 2"),
        ([*TRAIN, "--checkpoint", "."], "not a checkpoint of this model"),
    ],
)
def test_mistakes_are_named(arguments, message, run):
    with pytest.raises(SystemExit, match=message):
        run(*arguments)
