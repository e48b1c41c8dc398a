"""Elementwise ops that need no gradient work on the parts of a fully sharded weight."""

import copy

import numpy as np
import pytest

import shardwise as sw
from shardwise import Replicate, Shard, nn
from tests.support import assert_same, sample

pytestmark = pytest.mark.ranks(4)

UPDATES = {
    "moving average": lambda old, new: 0.9 * old + 0.1 * new,
    "interpolation": lambda old, new: old + (new - old) * 0.1,
    "in place": lambda old, new: old.__imul__(0.9).__iadd__(0.1 * new),
    "clipped": lambda old, new: np.where(abs(new) > 0.5, np.clip(new, -1, 1), np.sign(new) * old**2),
    "cast": lambda old, new: old - new.astype(np.float32).astype(float).round(1),
    "broadcast": lambda old, new: new * np.arange(6.0) + old,
}


def weight(seed):
    mesh = sw.init_mesh((2, 2), ("dp", "tp"))
    made = sw.shard_tensor(sample((17, 6), seed=seed), mesh, {"tp": Shard(1)}, requires_grad=True)
    return nn.fully_shard([made], "dp")[0]


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_gathers_nothing(name):
    new = weight(1)
    starts = copy.deepcopy, lambda w: w.detach().copy()
    for start, update in zip(starts * 2, [UPDATES[name]] * 2 + [sw.compile(UPDATES[name])] * 2, strict=True):
        old = start(weight(0))
        with sw.no_grad(), sw.comm_log() as log:
            old[...] = update(old, new)
        assert not log.events and old.placements == new.placements
        assert_same(old, UPDATES[name](sample((17, 6)), sample((17, 6), seed=1)))


def test_the_result_is_gathered_for_use_as_the_weight_is():
    w = weight(0)
    x = sw.shard_tensor(sample((4, 17)), w.mesh, {"dp": Shard(0)})
    with sw.no_grad(), sw.comm_log() as log:
        out = x @ (2 * w)
    assert log.counts == {"all_gather": 1} and out.placements == (Shard(0), Shard(1))
    assert_same(out, sample((4, 17)) @ (2 * sample((17, 6))))
    assert (2 * w).placements == (Replicate(), Shard(1))


def test_a_plain_tensor_does_not_become_fully_sharded_by_a_write():
    w = weight(0).detach()
    plain = w.copy()
    plain[...] = 2 * w
    with sw.comm_log() as log:
        plain.sum(axis=1)
    assert not log.events


@pytest.mark.slow
def test_an_update_that_is_large_enough_to_fuse():
    mesh, arrays = sw.init_mesh((4,), ("dp",)), [sample((301, 256), seed=seed) for seed in (0, 1)]
    old, new = nn.fully_shard([sw.shard_tensor(array, mesh, requires_grad=True) for array in arrays])
    update = sw.compile(UPDATES["moving average"])
    with sw.no_grad(), sw.comm_log() as log:
        average = update(update(old, new), new)
    assert not log.events and average.placements == new.placements
    assert_same(average, 0.81 * arrays[0] + 0.19 * arrays[1])
