import json
import time

import pytest

import shardwise as sw
from shardwise import Replicate, Shard
from tests.support import sample


@pytest.mark.ranks(1, 3)
def test_the_table_and_the_trace_name_ops_and_lines(mesh, tmp_path):
    x = sw.shard_tensor(sample((5, 3)), mesh, [Shard(0)])
    x * x
    with sw.profile(tmp_path / "trace.json") as profile:
        for _ in range(3):
            y = x * x
        y.reshard([Replicate()])
    rows = {row.op: row for row in profile.rows}
    assert rows["multiply"].calls == 3
    assert rows["multiply"].source.startswith("test_profiler.py:")
    assert rows["multiply"].compute > 0 == rows["multiply"].transfer
    assert rows["multiply"].source in str(profile)
    if sw.rank() == 0:
        events = [
            e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"
        ]
        assert {event["pid"] for event in events} == set(mesh.ranks)
        kinds = [event["args"]["kind"] for event in events if event["cat"] == "transfer"]
        assert kinds == ["all_gather"] * (mesh.size() if mesh.size() > 1 else 0)


@pytest.mark.ranks(2)
def test_time_before_a_late_peer_arrives_counts_as_waiting(mesh):
    x = sw.shard_tensor(sample((5, 3)), mesh, [Shard(0)])
    with sw.profile() as profile:
        time.sleep(0.5 * sw.rank())
        x.reshard([Replicate()])
    assert [row.waiting > 0 for row in profile.rows] == [sw.rank() == 0]


@pytest.mark.ranks(2)
def test_a_path_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    with (
        pytest.raises(sw.ShardwiseError, match="folder that exists"),
        sw.profile(tmp_path / "no" / "trace.json"),
    ):
        pytest.fail("the block ran")
