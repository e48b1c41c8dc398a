"""Every row of the op table, with its gradients, on the device."""

import numpy as np
import pytest

import shardwise as sw
from tests.gpu.conftest import REAL
from tests.op_table.harness import all_rows, check_row
from tests.real_cupy.rows import is_refusal


@pytest.mark.slow
@pytest.mark.ranks(*((1, 2, 4) if REAL else (2,)))
@pytest.mark.parametrize("name", all_rows())
def test_row(name, cupy):
    mesh = sw.init_mesh((2, 2)) if sw.world_size() == 4 else sw.init_mesh()
    try:
        check_row(all_rows()[name], [mesh], device="cuda", limit=4 if REAL else 2)
    except sw.ShardwiseError as error:
        if not is_refusal(name, np.dtype(float), error):
            raise
