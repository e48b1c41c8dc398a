import numpy as np
import pytest

import shardwise as sw
from tests.support import sample


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_large_second_differences_equal_numpys_bit_for_bit(mesh, axis):
    array = sample((47, 53, 61))
    for split in range(3):
        x = sw.shard_tensor(array, mesh, [sw.Shard(split)])
        with sw.comm_log() as log:
            result = np.diff(x, 2, axis, prepend=0, append=0)
        assert log.bytes_received <= (2 * array.nbytes // array.shape[axis] if split == axis else 0)
        np.testing.assert_array_equal(result.numpy(), np.diff(array, 2, axis, prepend=0, append=0))
