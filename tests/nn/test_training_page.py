import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "training.md"


@pytest.mark.ranks(4)
def test_the_examples_run_as_one_program():
    program = "".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    assert "assert" in program
    exec(program, {"__name__": "__main__"})
