"""Reshard plans, played through for all ranks in one process."""

import functools
import itertools
import math
import random

import numpy as np
import pytest

from shardwise import DistAttr, ProcessMesh, TensorSpec
from shardwise.comm.plan import Transfer, plan_transfer, reshard_cost, transfer_cost
from shardwise.layout import parts
from tests.simulation import IDENTITIES, REDUCERS, assemble, grid_mesh, scatter
from tests.support import all_layouts, slow

REDUCTIONS = ("all_reduce", "reduce_scatter")


def reduce_step(steps, blocks):
    reduced = {}
    for rank, step in steps.items():
        terms = [blocks[rank][(*step.keep[0], ...)]]
        assert sorted([rank, *(message.peer for message in step.messages)]) == sorted(step.group)
        for message in step.messages:
            (answer,) = (theirs for theirs in steps[message.peer].messages if theirs.peer == rank)
            terms.append(blocks[message.peer][(*answer.send, ...)])
        assert {term.shape for term in terms} == {step.shape}
        reduced[rank] = np.asarray(functools.reduce(REDUCERS[step.reduction], terms))
    return reduced


def exchange_step(steps, blocks):
    exchanged = {}
    for rank, step in steps.items():
        block = np.full(step.shape or (), IDENTITIES.get(step.reduction, np.nan))
        if step.keep:
            block[step.keep[1]] = blocks[rank][step.keep[0]]
        received = 0
        for message in step.messages:
            assert message.peer in step.group
            (answer,) = (theirs for theirs in steps[message.peer].messages if theirs.peer == rank)
            assert (answer.send is None) == (message.receive is None)
            if message.receive is not None:
                payload = blocks[message.peer][(*answer.send, ...)]
                assert payload.shape == block[message.receive].shape
                block[message.receive] = payload
                received += payload.nbytes
        assert received == step.bytes_received
        assert step.kind != "local" or not step.messages
        if step.shape is not None:
            exchanged[rank] = block
    return exchanged


def play(transfer, blocks):
    """Every rank's new block, and its steps."""
    ranks = sorted({*transfer.source.mesh.ranks, *transfer.target.mesh.ranks})
    plans = {rank: plan_transfer(transfer, rank) for rank in ranks}
    for run, reduces in ((reduce_step, True), (exchange_step, False)):
        steps = {r: step for r in ranks for step in plans[r] if (step.kind in REDUCTIONS) == reduces}
        for step in steps.values():
            assert {(steps[peer].kind, steps[peer].group) for peer in step.group} == {(step.kind, step.group)}
        blocks = run(steps, blocks) if steps else blocks
    return blocks, plans


def check(shape, source, target):
    whole = np.arange(1.0, math.prod(shape) + 1).reshape(shape)
    transfer, before = Transfer(TensorSpec(shape, source, whole.dtype), target), scatter(whole, source)
    after, plans = play(transfer, before)
    assert np.array_equal(assemble(after, shape, target), whole), transfer
    received = {rank: sum(step.bytes_received for step in plan) for rank, plan in plans.items()}
    # A tiny allreduce trades a few bytes for a round.
    if not any(step.kind == "all_reduce" and step.swaps_terms for plan in plans.values() for step in plan):
        assert sum(received.values()) == transfer_cost(transfer) == reshard_cost(transfer.source, target)
    if not source.partial and not target.partial:
        for rank, block in after.items():
            lacked = set(block.flat) - set(before[rank].flat if rank in before else ())
            assert received[rank] == len(lacked) * whole.itemsize, transfer
    return plans


def pairs(source_mesh, target_mesh, ndim, partial=("sum", "sum"), at_most=None):
    every = list(
        itertools.product(
            all_layouts(source_mesh, ndim, partial[0]), all_layouts(target_mesh, ndim, partial[1])
        )
    )
    return random.Random(0).sample(every, at_most) if at_most and len(every) > at_most else every


@pytest.mark.parametrize(
    ("mesh_shape", "shape"),
    [((1,), (3, 2)), ((4,), (5, 3, 2)), ((2, 3), (7, 4)), ((3, 2), (2, 1, 5)), slow((2, 2, 2), (5, 9))],
)
def test_a_rank_receives_exactly_what_it_lacks(mesh_shape, shape):
    mesh = grid_mesh(mesh_shape)
    for source, target in pairs(mesh, mesh, len(shape), (None, None)):
        check(shape, source, target)


@pytest.mark.parametrize(
    "mesh_shape", [(3,), (2, 3), slow((2, 2, 2)), slow((1, 3)), slow((2, 1, 2))], ids=str
)
@pytest.mark.parametrize("shape", [(), (7,), (5, 4), (0, 3)], ids=str)
def test_partial_sums(mesh_shape, shape):
    mesh = grid_mesh(mesh_shape)
    for source, target in pairs(mesh, mesh, len(shape), at_most=400 if 0 not in shape else 40):
        check(shape, source, target)


@pytest.mark.slow
@pytest.mark.parametrize("ops", list(itertools.product(REDUCERS, repeat=2)), ids="-".join)
def test_every_partial_op_to_every_other(ops):
    mesh = grid_mesh((2, 2))
    for source, target in pairs(mesh, mesh, 1, ops):
        if source.partial or target.partial:
            check((5,), source, target)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([[0, 1], [2, 3]], [0, 1, 2, 3]),
        ([[0, 1], [2, 3]], [[3, 1], [0, 2]]),
        ([[0, 1, 2], [3, 4, 5]], [[0, 1], [2, 3], [4, 5]]),
        ([0, 1], [2, 3]),
        ([0, 1, 2], [[2, 5], [1, 4]]),
        ([4], [[0, 1], [4, 3]]),
        ([[0, 1], [2, 3]], [2]),
        (1, [0, 1]),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(), (5, 3)], ids=str)
def test_other_meshes_and_other_ranks(old, new, shape):
    for source, target in pairs(ProcessMesh(old), ProcessMesh(new), len(shape), at_most=150):
        check(shape, source, target)


@pytest.mark.parametrize(
    ("old", "owed", "new", "expected"),
    [
        ([0, -1], [], [-1, -1], [("all_gather", "a")]),
        ([[0, 1], -1], [], [-1, -1], [("all_gather", "ab")]),
        ([[1, 0], -1], [], [-1, -1], [("all_gather", "ab")]),
        ([[0, 1], -1], [], [0, -1], [("all_gather", "b")]),
        ([[0, 1], -1], [], [1, -1], [("all_to_all", "ab")]),
        ([0, 1], [], [-1, -1], [("all_gather", "ab")]),
        ([0, 1], [], [-1, 1], [("all_gather", "a")]),
        ([0, -1], [], [-1, 1], [("all_gather", "a")]),
        ([0, -1], [], [-1, 0], [("all_to_all", "a")]),
        ([0, 1], [], [1, 0], [("all_to_all", "ab")]),
        ([-1, -1], [], [[1, 0], -1], []),
        ([0, -1], [], [[0, 1], -1], []),
        ([-1, -1], [0, 1], [-1, -1], [("all_reduce", "ab")]),
        ([0, -1], [1], [0, -1], [("all_reduce", "b")]),
        ([-1, -1], [1], [0, -1], [("all_reduce", "b")]),
        ([-1, -1], [0, 1], [1, 0], [("reduce_scatter", "ab")]),
        ([0, -1], [1], [[0, 1], -1], [("reduce_scatter", "b")]),
        ([0, -1], [1], [-1, -1], [("reduce_scatter", "b"), ("all_gather", "ab")]),
    ],
    ids=str,
)
def test_steps_have_the_names_that_users_know(old, owed, new, expected):
    mesh = ProcessMesh([[0, 1], [2, 3]], ("a", "b"))
    for plan in check((8, 8), DistAttr(mesh, old, owed), DistAttr(mesh, new)).values():
        assert [(step.kind, "".join(step.mesh_dims)) for step in plan if step.kind != "local"] == expected


@pytest.mark.parametrize("old", [[-1, -1], [0, -1], [0, 1], [[1, 0], -1]], ids=str)
def test_becoming_partial_is_free(old):
    mesh = grid_mesh((2, 3))
    source = TensorSpec((5, 7), DistAttr(mesh, old))
    assert transfer_cost(Transfer(source, DistAttr(mesh, [-1, -1], [0, 1]))) == 0


@pytest.mark.parametrize(
    ("old", "owed", "new", "expected"),
    [
        ([0, 1], [], [-1, -1], ["all_gather"]),
        ([0, -1], [], [-1, -1], ["all_to_all"]),
        ([-1, -1], [0, 1], [-1, 0], ["reduce_scatter"]),
        ([-1, -1], [0, 1], [0, -1], ["reduce_scatter"]),
        ([[0, 1], -1], [], [0, -1], []),
    ],
    ids=str,
)
def test_the_same_ranks_in_another_shape_take_no_detour(old, owed, new, expected):
    source, target = DistAttr(grid_mesh((2, 2)), old, owed), DistAttr(grid_mesh((4,)), new)
    for plan in check((12, 8), source, target).values():
        assert [step.kind for step in plan if step.kind != "local"] == expected


def test_free_slicing_comes_before_the_reduction():
    mesh = grid_mesh((2, 4))
    for plan in check((8, 8), DistAttr(mesh, [-1, -1], [0]), DistAttr(mesh, [1, -1])).values():
        assert sum(step.bytes_received for step in plan) == 8 * 8 * 8 // 4


def test_a_region_that_several_peers_want_is_packed_once():
    mesh = grid_mesh((4, 2))
    transfer = Transfer(TensorSpec((8, 8), DistAttr(mesh, [[0, 1], -1])), DistAttr(mesh, [-1, 1]))
    (step,) = plan_transfer(transfer, 3)
    assert len(list(itertools.groupby(message.send for message in step.messages))) == 2


@pytest.mark.parametrize("window", [slice(1, None), slice(None, -2), slice(None, None, -1), slice(2, 9, 3)])
def test_ranks_can_ask_for_any_strided_indices(window):
    mesh, whole = grid_mesh((3,)), np.arange(22.0).reshape(11, 2)
    indices = range(11)[window]
    wanted = (tuple(indices[at::3] for at in range(3)), None)
    for source in all_layouts(mesh, 2):
        transfer = Transfer(TensorSpec((11, 2), source, float), DistAttr(mesh, [0, -1]), wanted)
        for rank, block in play(transfer, scatter(whole, source))[0].items():
            assert np.array_equal(block, whole[window][rank::3])


@pytest.mark.parametrize(("length", "before", "after"), [(13, 1, 1), (13, 0, 2), (7, 4, 3), (2, 1, 1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_halo_joins_what_lies_on_both_sides_in_one_step(length, before, after, axis):
    mesh = grid_mesh((2, 3))
    whole = np.moveaxis(np.arange(5.0 * length).reshape(length, 5), 0, axis)

    def widened(own):
        return range(max(own.start - before, 0), min(own.stop + after, length))

    for layout in all_layouts(mesh, 2):
        along = tuple(map(widened, parts(length, layout.part_count(axis))))
        wanted = (None, along) if axis else (along, None)
        transfer = Transfer(TensorSpec(whole.shape, layout, float), layout, wanted, halo=axis)
        blocks, plans = play(transfer, scatter(whole, layout))
        assert {len(plan) for plan in plans.values()} == {1}
        assert transfer_cost(transfer) == sum(block.nbytes for block in blocks.values())
        for rank, block in blocks.items():
            box = list(layout.box(whole.shape, rank))
            box[axis] = [index for index in widened(box[axis]) if index not in box[axis]]
            if not layout.partial:
                assert np.array_equal(block, whole[np.ix_(*box)])


def test_one_rank_of_4096_plans_alone():
    mesh = grid_mesh((64, 64))
    source = TensorSpec((2**16, 2**16), DistAttr(mesh, [[0, 1], -1]))
    transfer = Transfer(source, DistAttr(mesh, [-1, [0, 1]]))
    (step,) = plan_transfer(transfer, 1234)
    assert (step.kind, len(step.messages), step.bytes_received) == ("all_to_all", 4095, 4095 * 16 * 16 * 4)
    assert transfer_cost(transfer) == 4096 * step.bytes_received
