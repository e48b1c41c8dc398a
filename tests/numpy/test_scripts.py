"""Whole scripts, with one import changed, print what they print under NumPy."""

import re
from pathlib import Path

import pytest

import shardwise as sw
from tests.support import slow

SCRIPTS = sorted((Path(__file__).parent / "scripts").glob("*.py"))


def rounded(text):
    """Sums in another order differ in their last digits."""
    return re.sub(r"\d\.\d{9,}", lambda number: f"{float(number[0]):.7f}", text)


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore::shardwise.FallbackWarning")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
@pytest.mark.parametrize(
    ("nbytes", "compiles"), [(512, False), slow(0, False), slow(512, True), (2**20, False)]
)
def test_a_script_prints_the_same(script, nbytes, compiles, split_from, capsys):
    split_from(nbytes)
    text = script.read_text()
    exec(text, {})
    expected = capsys.readouterr().out
    changed = text.replace("import numpy as np", "import shardwise.numpy as np")
    (sw.compile(exec) if compiles else exec)(changed, {})
    assert rounded(capsys.readouterr().out) == rounded(expected)
