import numpy as np
import pytest

import shardwise as sw


@pytest.mark.ranks(1, 2, 3)
def test_column_sums(mesh):
    whole = np.arange(20.0).reshape(5, 4)
    x = sw.shard_tensor(whole, mesh, [sw.Shard(0)])
    sw.testing.assert_close(x.sum(axis=0), whole.sum(axis=0))


@pytest.mark.ranks(2)
def test_the_mean_takes_one_allreduce(mesh):
    x = sw.shard_tensor(np.arange(8.0), mesh, [sw.Shard(0)])
    with sw.comm_log() as log:
        assert float(x.mean()) == 3.5
    assert log.counts == {"all_reduce": 1}
