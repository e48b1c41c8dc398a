"""The user's own code for each rank, inside a differentiable program."""

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.graph.recording import recorder
from tests.support import assert_same, distribute, sample

pytestmark = pytest.mark.ranks(4)
A = sample((6, 3))


def test_replicas_that_are_used_apart_add_their_gradients(mesh):
    x, w = sw.shard_tensor(A, mesh, [Shard(0)], requires_grad=True), sw.ones(3, mesh, requires_grad=True)
    mine = x.to_local() ** 2 @ w.to_local()
    assert mine.mesh.ranks == (sw.rank(),)
    sw.from_local(mine.sum(), mesh, [Partial()], shape=()).backward()
    assert_same(x.grad, 2 * A)
    assert_same(w.grad, (A**2).sum(axis=0))


@pytest.mark.parametrize("placement", [Shard(1), Replicate(), Partial()])
@pytest.mark.parametrize("shape", [A.shape, None])
def test_there_and_back(mesh, placement, shape):
    x = distribute(A, sw.shard_tensor(A, mesh, [placement]).dist_attr, requires_grad=True)
    y = sw.from_local(x.to_local() * 2, mesh, [placement], shape=shape)
    (y * y).sum().backward()
    assert_same(y, 2 * A)
    assert_same(x.grad, 8 * A)


def test_blocks_of_any_length(mesh):
    x = sw.shard_tensor(A, mesh, [Shard(0)], requires_grad=True)
    mine = x.to_local()
    kept = sw.from_local(mine[mine > 0], mesh, [Shard(0)])
    (kept * np.arange(len(kept))).sum().backward()
    assert_same(kept, A[A > 0])
    assert_same(x.grad, np.where(A > 0, (A > 0).cumsum().reshape(A.shape) - 1.0, 0))


@pytest.mark.filterwarnings("error")
def test_shapes_that_depend_on_a_ranks_data_stay_its_own(mesh):
    mine = sw.arange(9, mesh, [Shard(0)]).to_local()
    scale = sw.shard_tensor([2.0], sw.ProcessMesh([sw.rank()]), requires_grad=True)
    with sw.comm_log() as log:
        found = [np.bincount(mine), np.unique(mine // 2), np.nonzero(mine % 2)[0], np.hypot.reduce(mine)]
        (scale * mine).sum().backward()
    a = mine.numpy()
    expected = [np.bincount(a), np.unique(a // 2), np.nonzero(a % 2)[0], np.hypot.reduce(a)]
    assert [part.tolist() for part in found] == [part.tolist() for part in expected] and not log.events
    assert scale.grad.tolist() == [a.sum()]


@pytest.mark.parametrize("dim", [None, "b"])
def test_all_to_all(dim):
    mesh = sw.ProcessMesh([[3, 1], [0, 2]], ["a", "b"])
    group = mesh.group(sw.rank(), [1] if dim else [0, 1])
    rows = np.repeat(10.0 * sw.rank() + np.array(group), group)[:, None]
    leaf = sw.shard_tensor(rows, sw.ProcessMesh([sw.rank()]), requires_grad=True)
    with sw.comm_log() as log, sw.no_implicit_comm():
        arrived, counts = sw.all_to_all(leaf, group, mesh, dim)
    assert counts.tolist() == [sw.rank()] * len(group)
    assert arrived[:, 0].tolist() == np.repeat(10.0 * np.array(group) + sw.rank(), sw.rank()).tolist()
    assert [(e.op, e.bytes_received) for e in log.events] == [
        ("all_to_all", 8 * (sw.rank() + 1) * (len(group) - 1))
    ]
    (arrived * sw.rank()).sum().backward()
    assert leaf.grad.tolist() == (rows % 10).tolist()
    assert sw.all_to_all(arrived.numpy(), counts, mesh, dim)[0].tolist() == rows.tolist()


@pytest.mark.parametrize("counts", [[1, 1, 1], [2, 2, 0, -1], [1, 1, 1, 1], [1.0, 1.0, 1.0, 0.0]])
def test_bad_counts_on_one_rank_raise_on_all(mesh, counts):
    with pytest.raises(ValueError, match="rank 2 passed"):
        sw.all_to_all(np.zeros(3), counts if sw.rank() == 2 else [3, 0, 0, 0], mesh)


def test_a_tensor_of_several_ranks_is_not_a_block(mesh):
    x = sw.ones(4, mesh)
    for attempt in (lambda: sw.from_local(x, mesh, shape=4), lambda: sw.all_to_all(x, [1] * 4, mesh)):
        with pytest.raises(ValueError, match="to_local"):
            attempt()


def test_compiled_ranks_still_record_the_same_and_a_plan_estimates_the_exchange(mesh, monkeypatch):
    w = sw.shard_tensor(sample((3, 3)), mesh, requires_grad=True)

    def step(x):
        w.grad = None
        h = np.tanh(x @ w)
        scale, mine = (h * h).sum() ** 0.5, h.to_local()
        shift = (h + 1).sum() ** 2
        for _ in range(sw.rank()):
            mine = mine.copy() + np.zeros(3) + 0 * mine.detach()
        shift = shift + (h + 2).sum() ** 2
        counts = np.roll([0, 2, 1, 1], sw.rank())
        back = sw.all_to_all(*sw.all_to_all(mine * mine, counts, mesh), mesh)[0]
        loss = (sw.from_local(back, mesh, [Shard(0)], shape=h.shape) / scale).sum() + shift
        loss.backward()
        return loss, w.grad

    x = sw.shard_tensor(sample((16, 3)), mesh, [Shard(0)])
    expected, agreed, agree = [part.numpy() for part in step(x)], [], recorder.agreed_results
    monkeypatch.setattr(recorder, "agreed_results", lambda *given: agreed.append(agree(*given)) or agreed[-1])
    for found, value in zip(sw.compile(step)(x), expected, strict=True):
        assert_same(found, value)
    assert agreed and None not in agreed
    estimates = [event for event in sw.explain(step, x).events if event.is_estimate]
    assert [(event.op, event.bytes_received) for event in estimates] == [("all_to_all", 3 * (24 + 8))] * 4
