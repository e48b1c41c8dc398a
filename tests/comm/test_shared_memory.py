import itertools

import numpy as np
import pytest

import shardwise as sw
from shardwise.comm import shared_memory
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes


@pytest.fixture
def rounds(monkeypatch):
    """Sends everything through outboxes so small that most messages take several chunks."""
    sw.init()
    taken, deliver = [], shared_memory.Outboxes.deliver

    def counted(*arguments):
        for arrivals in deliver(*arguments):
            taken.append(len(arrivals))
            yield arrivals

    monkeypatch.setattr(shared_memory, "SMALLEST_BYTES", 1)
    monkeypatch.setattr(shared_memory, "OUTBOX_BYTES", 2 * 4096 * (sw.world_size() - 1))
    monkeypatch.setattr(shared_memory.Outboxes, "deliver", counted)
    return taken


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 2501), np.float64), ((1501, 7), np.int16), ((2, 3), sw.bfloat16)]
)
def test_every_reshard_arrives_whole_in_chunks(rounds, shape, dtype):
    array = sample(shape, dtype)
    for mesh in world_meshes():
        pairs = list(itertools.product(all_layouts(mesh, 2), repeat=2))
        for source, target in pairs[:: 1 if mesh.ndim == 1 else 5]:
            assert_same(distribute(array, source).reshard(target), array)
    assert any(rounds)


@pytest.mark.ranks(3)
def test_windows_and_other_meshes(rounds, mesh):
    array = sample((2000, 5))
    x = sw.shard_tensor(array, mesh, [sw.Shard(0)])
    assert_same(x[::-3, 1:], array[::-3, 1:])
    assert_same(x.reshard([sw.Shard(1)], sw.ProcessMesh([2, 0])), array)
    assert any(rounds)
