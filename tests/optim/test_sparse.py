"""Embeddings with sparse=True: the dense result, at the cost of the rows looked up."""

import tracemalloc

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes

IDS = np.array([[1, 4, 1], [6, 2, 4]])
G = sample((2, 3, 3), seed=1)
DENSE = np.zeros((7, 3))
np.add.at(DENSE, IDS, G)
DENSE[2] = 0


def look_up(table, ids=IDS):
    (sw.embedding(ids, table, padding_idx=2, sparse=True) * G).sum().backward()


@pytest.mark.ranks(1, 3, 4)
def test_gradient_clipping_and_step_in_every_layout():
    for mesh in world_meshes():
        for attr in all_layouts(mesh, 2, None):
            table = distribute(sample((7, 3)), attr, True)
            look_up(table)
            look_up(table, sw.shard_tensor(IDS, mesh, {0: Shard(0)}))
            assert_same(table.grad, 2 * DENSE)
            norm = np.linalg.norm(2 * DENSE)
            assert_same(sw.optim.clip_grad_norm([table], 1.0), norm)
            sw.optim.SGD([table], 0.5).step()
            assert_same(table, sample((7, 3)) - DENSE / (norm + 1e-6))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [np.float64, sw.bfloat16])
def test_adamw_leaves_other_rows_alone(dtype, mesh):
    start = sample((7, 3), dtype)
    table = sw.shard_tensor(start, mesh, [Shard(0)], requires_grad=True)
    look_up(table)
    sw.optim.AdamW([table], 0.25, weight_decay=2.0).step()
    assert_same(table, np.where(DENSE != 0, start / 2 - np.sign(DENSE) / 4, start).astype(dtype), 1e-2)


@pytest.mark.ranks(3)
def test_it_mixes_with_dense_gradients_and_edits(mesh):
    table = sw.shard_tensor(sample((7, 3)), mesh, [Shard(0)], requires_grad=True)
    look_up(table)
    table.sum().backward()
    look_up(table)
    assert_same(table.grad, 2 * DENSE + 1)
    table.grad = None
    look_up(table * 3)
    assert_same(table.grad, 3 * DENSE)
    table.grad = None
    look_up(table)
    with table.grad.edit_local() as block:
        block += 1
    sw.optim.SGD([table], 1.0).step()
    assert_same(table, sample((7, 3)) - DENSE - 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fully_sharded", [False, True])
def test_a_step_costs_neither_the_memory_nor_the_traffic_of_the_table(fully_sharded, mesh):
    table = sw.zeros((200_000, 3), mesh, requires_grad=True)
    if fully_sharded:
        sw.nn.fully_shard([table], 0)
    optimizer = sw.optim.AdamW([table])

    def step():
        look_up(table, sw.shard_tensor(IDS, mesh, [Shard(0)]))
        sw.optim.clip_grad_norm([table], 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step()
    sw.release_memory()
    tracemalloc.start()
    with sw.comm_log() as log:
        step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert log.bytes_received < 1000 and peak < table.nbytes / 20
