import inspect

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard

pytestmark = pytest.mark.ranks(2)


def here():
    return f"test_log.py:{inspect.currentframe().f_back.f_lineno}"


def test_an_event_names_its_kind_dims_size_op_and_line():
    mesh = sw.init_mesh(dim_names=("tp",))
    x = sw.ones((5, 4), mesh, [Shard(0)], dtype=np.float32)
    with sw.comm_log() as log:
        _, first = x.reshard([Replicate()]), here()
        _, second = np.exp(x.sum(axis=0)), here()
    assert [(e.kind, e.mesh_dims, e.bytes_received, e.op, e.source) for e in log.events] == [
        ("all_gather", ("tp",), (32, 48)[sw.rank()], "reshard", first),
        ("all_reduce", ("tp",), 16, "exp", second),
    ]
    assert log.counts == {"all_gather": 1, "all_reduce": 1}
    assert log.counts["all_to_all"] == 0
    assert log.bytes_received == (48, 64)[sw.rank()]
    assert [line.split() for line in str(log).splitlines()[2:]] == [
        ["all_reduce", "tp", "exp", second, "16"],
        ["total", str(log.bytes_received)],
    ]


def test_logs_nest_and_end_with_their_block(mesh):
    x = sw.ones((4,), mesh, [Shard(0)])
    with sw.comm_log() as outer:
        x.numpy()
        with pytest.raises(ZeroDivisionError), sw.comm_log() as inner:
            _ = x.numpy().size // 0
        x.numpy()
    x.numpy()
    assert (len(outer.events), len(inner.events)) == (3, 1)


def test_local_work_logs_nothing(mesh):
    with sw.comm_log() as log:
        x = sw.shard_tensor(np.ones((4, 4)), mesh).reshard([Shard(1)])
        repr((x @ x.T).sum()), x.reshard([Partial()]), x.local, x.local_slices, x.copy()
    assert (log.events, log.bytes_received, str(log)) == ([], 0, "no transfers")


def test_no_implicit_comm_stops_only_ops_that_would_send(mesh):
    rows, columns = (sw.ones((4, 4), mesh, [Shard(axis)]) for axis in (0, 1))
    total = rows.sum()
    for _ in range(2):
        with sw.no_implicit_comm(), sw.comm_log() as log:
            with pytest.raises(sw.ShardwiseError, match=r"add would communicate.*Shard\(1\)"):
                rows + columns
            with pytest.raises(sw.ShardwiseError, match="exp would communicate"):
                np.exp(total)
            assert (rows + np.ones((4, 4))).placements == [Shard(0)]
            assert not log.events
            assert float((rows + columns.reshard([Shard(0)])).sum()) == 32
        # The second round finds the op in the cache.
        assert float((rows + columns).sum()) == 32
