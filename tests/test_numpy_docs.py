import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import shardwise as sw
from shardwise.runtime.registry import HANDLERS

DOCS = Path(__file__).parent.parent / "docs"


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "page", ["layouts.md", "numpy-differences.md", "extending.md", "numpy.md", "routing.md"]
)
def test_examples_run_and_print_what_the_page_shows(page, capsys):
    names, printed = {}, ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        if language == "python":
            exec(block, names)
            printed = capsys.readouterr().out
        elif sw.rank() == 0:
            assert printed == block
    assert "sw" in names


def test_most_of_numpys_functions_have_a_rule():
    functions = runpy.run_path(str(DOCS / "list_functions.py"))["dispatchable"]()
    assert {"sum", "zeros", "linalg.lstsq", "fft.rfft"} <= set(functions)
    assert sum(function in HANDLERS for function in functions.values()) >= 240


def test_the_table_of_functions_is_current():
    script = runpy.run_path(str(DOCS / "list_functions.py"))

    def names(text):
        return set(re.findall(r"`([\w.]+)`", text))

    fresh, stored = names(script["page"]()), names(script["PAGE"].read_text())
    # The page may name functions that an older NumPy lacks.
    stale = {name for name in stored - fresh if name.startswith("sw.") or hasattr(np, name)}
    assert not (fresh - stored) | stale, "run python docs/list_functions.py"
