"""MPI's own collectives, messages in pieces, and the limits on both."""

import os

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.comm import mpi_transport as module
from shardwise.comm.plan import Transfer, plan_transfer
from shardwise.comm.world import world
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes


@pytest.fixture
def native_calls(monkeypatch):
    """Makes every group a large one, and lists the collectives that MPI then runs."""
    calls = []
    finish = module.MpiTransport._finish
    monkeypatch.setattr(module, "DIRECT_GROUP_LIMIT", 1)
    monkeypatch.setattr(
        module.MpiTransport, "_finish", lambda self, step, r: (calls.append(step.kind), finish(self, step, r))
    )
    return calls


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("shape", [(5, 7), (1, 2), ()])
def test_native_collectives_give_every_layout(native_calls, shape):
    whole = sample(shape)
    for mesh in world_meshes():
        for source in all_layouts(mesh, len(shape)):
            x = distribute(whole, source)
            for target in all_layouts(mesh, len(shape), partial=None):
                assert_same(x.reshard(target), whole)
    assert set(native_calls) == ({"all_reduce", "reduce_scatter", "all_gather"} if shape else {"all_reduce"})


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("op", "dtype", "terms"),
    [
        ("max", "f4", [1, np.nan, 5]),
        ("sum", "i1", [100, 100, 100]),
        ("sum", bool, [True, False, True]),
        ("sum", sw.bfloat16, [1, 2, 3]),
    ],
)
def test_reductions_that_mpi_gets_wrong_are_not_left_to_it(native_calls, mesh, op, dtype, terms):
    terms = np.repeat(np.array(terms, dtype)[:, None], 100, axis=1)
    x = sw.from_local(terms[sw.rank()].copy(), mesh, [Partial(op)], shape=(100,))
    assert_same(x, terms.max(axis=0) if op == "max" else terms.sum(axis=0, dtype=dtype))
    assert native_calls == []


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("shape", "source", "target", "offered"),
    [
        ((2**10, 2**10), [Shard(0), Partial()], [Shard(0), Replicate()], True),
        ((2**15, 2**15), [Shard(0), Partial()], [Shard(0), Replicate()], False),
        # One part holds everything, and the others nothing.
        ((1, 2**28 + 1), [Shard(0), Partial()], [Shard(0), Shard(1)], False),
        ((2, 2**28), [Shard(0), Shard(1)], [Shard(0), Replicate()], True),
        ((3, 2**28), [Shard(0), Shard(1)], [Shard(0), Replicate()], False),
    ],
)
def test_all_ranks_refuse_a_collective_that_is_too_large_for_any(
    native_calls, shape, source, target, offered
):
    mesh = sw.init_mesh((2, 2))
    source, target = (sw.layout.as_attr(placements, mesh, 2) for placements in (source, target))
    (step,) = plan_transfer(Transfer(sw.TensorSpec(shape, source, np.float32), target), sw.rank())
    assert module.mpi_transport().offers(step) is offered


@pytest.mark.ranks(3)
def test_one_rank_without_room_for_a_communicator_keeps_all_point_to_point(native_calls, monkeypatch):
    monkeypatch.setattr(module.mpi_transport(), "communicators", {})
    if sw.rank() == 1:
        monkeypatch.setattr(module, "COMMUNICATOR_LIMIT", 0)
    whole = sample((7,))
    assert_same(sw.shard_tensor(whole, sw.init_mesh(), [Shard(0)]), whole)
    assert (native_calls, module.mpi_transport().communicators) == ([], {})


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", [np.uint8, np.float64, sw.bfloat16])
def test_long_messages_go_in_pieces(mesh, monkeypatch, dtype):
    monkeypatch.setattr(module, "MESSAGE_LIMIT_BYTES", 7)
    whole = sample((7, 9), dtype)
    assert_same(sw.shard_tensor(whole, mesh, [Shard(1)]).reshard([Shard(0)]), whole)


@pytest.mark.ranks(2)
def test_a_long_wait_is_no_fault(mesh):
    x = sw.shard_tensor(np.arange(4.0), mesh, [Shard(0)])
    if sw.rank() == 1:
        # Until rank 0 has begun to ask what keeps this one.
        world().watch.comm.Probe()
    assert_same(x, np.arange(4.0))


@pytest.mark.skipif("SHARDWISE_TEST_HUGE" not in os.environ, reason="needs 13 GiB; set SHARDWISE_TEST_HUGE=1")
@pytest.mark.ranks(2, timeout=1200)
def test_one_message_past_two_to_the_31_elements(mesh):
    # One row: rank 1 sends its whole half to rank 0. The period 251 is prime, so a shifted piece shows.
    periods = 2**31 // 251 + 1000
    pattern = [np.arange(251, dtype=np.uint8) + np.uint8(rank) for rank in range(2)]
    local = np.tile(pattern[sw.rank()], periods)[None]
    with sw.comm_log() as log:
        y = sw.from_local(local, mesh, [Shard(1)], shape=(1, 2 * local.size)).reshard([Shard(0)])
    if sw.rank() == 0:
        assert log.bytes_received == local.size > 2**31
        for half, expected in zip(y.local.reshape(2, periods, 251), pattern, strict=True):
            assert all((rows == expected).all() for rows in np.array_split(half, 64))
