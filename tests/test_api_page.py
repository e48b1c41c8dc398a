import re
import runpy
from pathlib import Path

import pytest

import shardwise as sw

PAGE = Path(__file__).parent.parent / "docs" / "api.md"


@pytest.mark.ranks(4)
def test_the_examples_run_as_one_program_and_print_what_the_page_shows(tmp_path, capsys):
    def blocks(language):
        return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL))

    script = tmp_path / str(sw.rank()) / "script.py"
    script.parent.mkdir()
    script.write_text(blocks("python"))
    runpy.run_path(str(script))
    assert capsys.readouterr().out == (blocks("text") if sw.rank() == 0 else "")
