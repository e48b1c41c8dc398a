"""Replicas hold the same bits, and the same strides, however each rank's block came to lie in memory."""

import random

import numpy as np
import pytest

import shardwise as sw
from shardwise import Replicate, Shard
from shardwise.comm.world import world
from shardwise.runtime.trees import leaves
from tests.graph.test_random_programs import random_program
from tests.op_table.harness import all_rows
from tests.support import all_layouts, sample, world_meshes

ORDERS = {
    "Fortran": lambda a: a.copy(order="F"),
    "every other": lambda a: np.stack([a, a], axis=-1)[..., 0],
    "reversed": lambda a: np.flip(np.flip(a).copy()) if a.ndim else a,
    "in a larger block": lambda a: np.stack([a] * (2 + 5000 // max(a.nbytes, 1)))[1, ...],
}


def oddly_stored(array, layout, order):
    """With a block in that order on rank 1 only."""
    block = sw.shard_tensor(array, layout.mesh, layout).local.copy()
    block = ORDERS[order](block) if sw.rank() == 1 else block
    return sw.from_local(block, layout.mesh, layout, shape=array.shape)


def assert_replicas_agree(results, what=""):
    tensors = leaves(results, sw.DistTensor)
    mine = [(x.local.tobytes(), x.local.size and x.local.strides) for x in tensors]
    everyones = world().comm.allgather(mine)
    for index, x in enumerate(tensors):
        seen = {}
        for rank in x.mesh.ranks:
            part = x.mesh.index(rank, [*x.dist_attr.sharded_dims, *x.dist_attr.partial])
            assert seen.setdefault(part, everyones[rank][index]) == everyones[rank][index], what


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_the_op_table():
    mesh = sw.init_mesh((2, 2))
    for name, row in all_rows().items():
        chooser = random.Random(name)
        for order in chooser.sample(list(ORDERS), 2):
            layouts = [chooser.choice(list(all_layouts(mesh, a.ndim, None))) for a in row.arguments]
            tensors = [oddly_stored(a, attr, order) for a, attr in zip(row.arguments, layouts, strict=True)]
            with np.errstate(all="ignore"):
                assert_replicas_agree([row.function(*tensors)], f"{name}, {order}, {layouts}")


@pytest.mark.ranks(4)
@pytest.mark.parametrize("order", ORDERS)
def test_random_programs(order):
    for seed, mesh in enumerate(world_meshes()):
        rng, layouts = np.random.default_rng([seed, len(order)]), list(all_layouts(mesh, 2, None))
        program = random_program(rng, layouts)
        for run in (program, sw.compile(program)):
            arrays = [sample((40, 40), np.float32, seed=index) for index in range(4)]
            tensors = [oddly_stored(array, rng.choice(layouts), order) for array in arrays]
            assert_replicas_agree([run(*tensors), tensors])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("order", ORDERS)
def test_every_way_in(mesh, order):
    whole = sample((300, 7), np.float32)
    mine = ORDERS[order](whole) if sw.rank() == 1 else whole
    tensors = [
        sw.from_local(mine, mesh, shape=whole.shape),
        sw.from_local(mine, mesh),
        sw.shard_tensor(mine, mesh),
        sw.shard_tensor(mine, mesh, src=1),
        oddly_stored(whole, sw.DistAttr(mesh, [0, -1]), order).reshard([Replicate()]),
    ]
    for x in tensors:
        assert_replicas_agree([x.sum(axis=0), x.T @ x, x.T.copy(), x[::-1].copy(), x.T[0] @ mine, x * mine])
    column = sw.shard_tensor(whole, mesh, [Shard(1)])[:, 0]
    assert_replicas_agree([column, column @ column])
