import re
from pathlib import Path

import shardwise as sw

PACKAGE = Path(sw.__file__).parent


def files_with(pattern, *parts):
    paths = [path for part in parts for path in (PACKAGE / part).rglob("*.py")]
    assert paths
    return [path.name for path in paths if re.search(pattern, path.read_text())]


def test_layers_optimizers_and_files_keep_out_of_a_tensors_slots():
    assert not files_with(r"\._(block|spec|slot|become)\b", "nn", "optim", "io", "examples")


def test_nothing_that_runs_an_op_reads_frames_or_swaps_classes():
    assert not files_with(
        r"_getframe|f_lasti|co_code|__class__ =|import (dis|opcode)\b", "runtime", "ops", "graph"
    )
