"""Released programs keep working.

Each file in `manual/` is the Python examples of one page at commit 22eaad4, end to end. Never edit them.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.examples.reference_decoder import publish
from tests.launch.jobs import run, with_shardwise

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).with_name("manual")
ROOT = str(Path(__file__).parents[2])

# Pages that show a 2 x 2 mesh need four ranks, and planning needs none.
RANKS = {"api": 4, "compile": 4, "layouts": 4, "readme": 4, "training": 4, "planning": 1}

ON_THE_STAND_IN = """
import runpy, sys, pytest
from tests import strict_cupy
strict_cupy.install(pytest.MonkeyPatch(), count=2)
runpy.run_path(sys.argv[1])
"""


def publish_tiny_model(folder):
    """A folder with a hub name is opened in that model's place, so nothing is downloaded."""
    folder.parent.mkdir()
    publish("gpt2", folder)
    words = ["The", "capital", "of", "France", "is", *(f"w{index}" for index in range(18))]
    model = {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(words)}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"model": model}))


@pytest.mark.parametrize("page", sorted(path.stem for path in MANUAL.glob("*.py")))
def test_the_examples_run_unchanged(page, tmp_path):
    script = shutil.copy(MANUAL / f"{page}.py", tmp_path / "example.py")
    command = with_shardwise(RANKS.get(page, 2), script)
    if page == "testing":
        command = [sys.executable, "-m", "pytest", script]
    elif page == "gpu":
        (tmp_path / "start.py").write_text(ON_THE_STAND_IN)
        command = with_shardwise(2, "start.py", script)
    elif page == "language_models":
        pytest.importorskip("tokenizers")
        publish_tiny_model(tmp_path / "distilbert" / "distilgpt2")
    status, output = run(command, tmp_path, PYTHONPATH=ROOT)
    assert status == 0, output
