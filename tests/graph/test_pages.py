import re
import runpy
from pathlib import Path

import pytest

import shardwise as sw

DOCS = Path(__file__).parents[2] / "docs"


def run_page(name, folder):
    """Run the page's examples as one program, and give the output that it shows."""

    def blocks(language):
        return re.findall(rf"```{language}\n(.*?)```", (DOCS / name).read_text(), re.DOTALL)

    folder.mkdir(exist_ok=True)
    (folder / "script.py").write_text("\n".join(blocks("python")))
    runpy.run_path(str(folder / "script.py"))
    return "".join(blocks("text"))


def words(text):
    """Without line numbers, which move whenever a model's file is edited."""
    return re.sub(r"\.py:\d+", ".py", text).split()


@pytest.mark.ranks(4)
def test_the_compile_page(tmp_path, capsys):
    shown = run_page("compile.md", tmp_path / str(sw.rank()))
    assert words(capsys.readouterr().out) == (words(shown) if sw.rank() == 0 else [])


@pytest.mark.slow
def test_the_planning_page(tmp_path, capsys):
    """Its 70B report is as shown, and its plan for distilgpt2 is no costlier than the hand-written one."""
    shown = run_page("planning.md", tmp_path)
    assert words(capsys.readouterr().out) == words(shown)
