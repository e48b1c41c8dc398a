"""Every row of the op table, with its gradients, on the device."""

import pytest

import shardwise as sw
from tests.gpu.conftest import REAL
from tests.op_table.harness import all_rows, check_row

# These, or their gradients, may be refused with a message that says so. Newer versions of CuPy have some.
NOT_IN_CUPY = {
    *(f"ufuncs: {name}" for name in ("bitwise_count", "spacing")),
    *(f"ufuncs: scipy {name}" for name in ("erfi", "dawsn", "psi", "j1", "i1", "jv", "yv", "iv", "kv")),
}


@pytest.mark.slow
@pytest.mark.ranks(*((1, 2, 4) if REAL else (2,)))
@pytest.mark.parametrize("name", all_rows())
def test_row(name, cupy):
    mesh = sw.init_mesh((2, 2)) if sw.world_size() == 4 else sw.init_mesh()
    try:
        check_row(all_rows()[name], [mesh], device="cuda", limit=4 if REAL else 2)
    except sw.ShardwiseError as error:
        if name not in NOT_IN_CUPY or not str(error).startswith("CuPy has no "):
            raise
