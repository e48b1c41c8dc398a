"""Gradients: their values, their layouts and the traffic they take."""

import gc
import itertools
import random
import weakref

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes


def leaf(array, mesh, placements=None):
    return sw.shard_tensor(array, mesh, placements, requires_grad=True)


def mlp_gradients(x, w1, w2):
    """Of (out * out).sum(), where out = x + tanh(x @ w1) @ w2."""
    hidden = np.tanh(x @ w1)
    d_out = 2 * (x + hidden @ w2)
    d_inner = d_out @ w2.T * (1 - hidden**2)
    return d_out + d_inner @ w1.T, x.T @ d_inner, hidden.T @ d_out


MLP = sample((7, 4), seed=1), sample((4, 5), seed=2), sample((5, 4), seed=3)


@pytest.mark.ranks(1, 3, 4)
def test_gradients_do_not_depend_on_the_layouts():
    rng = random.Random(0)
    for mesh, _ in itertools.product(world_meshes(), range(20)):
        layouts = [rng.choice(list(all_layouts(mesh, 2))) for _ in MLP]
        x, w1, w2 = leaves = [distribute(a, attr, True) for a, attr in zip(MLP, layouts, strict=True)]
        out = x + np.tanh(x @ w1) @ w2
        (out * out).sum().backward()
        for tensor, attr, expected in zip(leaves, layouts, mlp_gradients(*MLP), strict=True):
            assert tensor.grad.dist_attr.dims_mapping == attr.dims_mapping
            assert not set(tensor.grad.dist_attr.partial) & set(attr.partial)
            assert_same(tensor.grad, expected)


@pytest.mark.ranks(2, 3)
def test_a_megatron_block_takes_two_allreduces_each_way(mesh):
    first = leaf(sample((6, 8)), mesh)
    weights = [
        (leaf(sample((8, 12), seed=n), mesh, [Shard(1)]), leaf(sample((12, 8), seed=n), mesh, [Shard(0)]))
        for n in range(2)
    ]
    with sw.comm_log() as forward:
        x = first
        for up, down in weights:
            normed = np.tanh(x)
            # Three uses of one tensor, as in attention, must still share one reduction.
            x = x + ((normed @ up) * np.tanh(normed @ up) + normed @ up) @ down
        loss = (x * x).sum()
    with sw.comm_log() as backward:
        loss.backward()
        gradient = first.grad.reshard([Replicate()])
    assert forward.counts == backward.counts == {"all_reduce": 2}
    assert x.placements == gradient.placements == [Replicate()]
    assert all((up.grad.placements, down.grad.placements) == ([Shard(1)], [Shard(0)]) for up, down in weights)


@pytest.mark.ranks(2, 3)
def test_micro_batches_cost_no_traffic(mesh):
    table, w, b = (leaf(sample(shape), mesh) for shape in ((9, 4), (4, 3), (3,)))
    ids = np.random.default_rng(0).integers(0, 9, (3, 5))

    def backward(batch):
        out = sw.embedding(sw.shard_tensor(batch, mesh, [Shard(0)]), table) @ w + b
        (out * out).sum().backward()

    with sw.comm_log() as log:
        for batch in ids:
            backward(batch)
    assert not log.events
    assert [p.grad.placements for p in (table, w, b)] == [[Partial()]] * 3
    rows = sample((9, 4))[ids.ravel()]
    d_out = 2 * (rows @ sample((4, 3)) + sample((3,)))
    assert_same(w.grad, rows.T @ d_out)
    assert_same(b.grad, d_out.sum(0))
    assert_same(table.grad, np.eye(9)[ids.ravel()].T @ d_out @ sample((4, 3)).T)


@pytest.mark.ranks(4)
def test_a_training_step_on_a_data_by_tensor_parallel_mesh():
    mesh = sw.init_mesh((2, 2), ("dp", "tp"))
    x = sw.shard_tensor(MLP[0], mesh, {"dp": Shard(0)})
    w1, w2 = leaf(MLP[1], mesh, {"tp": Shard(1)}), leaf(MLP[2], mesh, {"tp": Shard(0)})
    with sw.comm_log() as log:
        out = x + np.tanh(x @ w1) @ w2
        (out * out).sum().backward()
    assert [(event.kind, event.mesh_dims) for event in log.events] == [("all_reduce", ("tp",))]
    assert (w1.grad.placements, w2.grad.placements) == ([Partial(), Shard(1)], [Partial(), Shard(0)])
    sw.optim.SGD([w1, w2], 0.5).step()
    assert (w1.placements, w2.placements) == ([Replicate(), Shard(1)], [Replicate(), Shard(0)])
    for tensor, before, gradient in zip((w1, w2), MLP[1:], mlp_gradients(*MLP)[1:], strict=True):
        assert_same(tensor, before - 0.5 * gradient)


@pytest.mark.ranks(2)
def test_accumulating_never_changes_a_gradient_that_was_read(mesh):
    x, w = sw.shard_tensor(np.ones((4, 3)), mesh, [Shard(0)]), leaf(np.ones((3, 2)), mesh)
    (x @ w).sum().backward()
    first, block = w.grad, w.grad.local
    (x @ w).sum().backward()
    assert_same(first, np.full((3, 2), 4.0))
    assert (block == 2).all()
    assert_same(w.grad, np.full((3, 2), 8.0))


@pytest.mark.ranks(2)
def test_gradients_that_share_a_value_stay_apart(mesh):
    a, b = (leaf(np.ones(4), mesh, [Shard(0)]) for _ in range(2))
    seed = sw.shard_tensor(np.arange(4.0), mesh, [Shard(0)])
    (a + b).backward(seed)
    (a + 0).backward(seed)
    b.grad *= 3
    assert_same(a.grad, 2 * np.arange(4.0))
    assert_same(b.grad, 3 * np.arange(4.0))
    assert_same(seed, np.arange(4.0))


@pytest.mark.ranks(2)
def test_a_gradient_grows_on_after_it_was_reduced_or_assigned(mesh):
    x, w = sw.shard_tensor(np.ones((4, 3)), mesh, [Shard(0)]), leaf(np.ones((3, 2)), mesh)
    (x @ w).sum().backward()
    np.sqrt(w.grad)
    (x @ w).sum().backward()
    assert_same(w.grad, np.full((3, 2), 8.0))
    w.grad = np.ones((3, 2))
    (x @ w).sum().backward()
    assert_same(w.grad, np.full((3, 2), 5.0))
    w.grad = None
    (x @ w).sum().backward()
    assert_same(w.grad, np.full((3, 2), 4.0))


@pytest.mark.ranks(4)
def test_through_a_reshard_between_any_layouts():
    mesh, weights = sw.init_mesh((2, 2)), sample((5, 3), seed=1)
    pairs = list(itertools.product(all_layouts(mesh, 2), repeat=2))
    for source, target in random.Random(0).sample(pairs, 50):
        x = distribute(sample((5, 3)), source, requires_grad=True)
        (x.reshard(target) * weights).sum().backward()
        assert x.grad.dist_attr.dims_mapping == source.dims_mapping
        assert_same(x.grad, weights)


@pytest.mark.ranks(3, 4)
def test_a_pipeline_whose_ranks_are_outside_each_others_mesh():
    early, late = sw.ProcessMesh([0, 1]), sw.ProcessMesh(list(range(2, sw.world_size())))
    x, w1, w2 = leaf(MLP[0], early, [Shard(0)]), leaf(MLP[1], early), leaf(MLP[2], late, [Shard(0)])
    hidden = np.tanh(x @ w1).reshard([Shard(1)], mesh=late)
    out = x.reshard([Replicate()], mesh=late) + hidden @ w2
    (out * out).sum().backward()
    for tensor, expected in zip((x, w1, w2), mlp_gradients(*MLP), strict=True):
        assert tensor.grad.mesh == tensor.mesh
        assert (tensor.grad.local is None) == (sw.rank() not in tensor.mesh)
        assert_same(tensor.grad, expected)
    sw.optim.SGD([w1, w2], 1.0).step()
    assert_same(w2, MLP[2] - mlp_gradients(*MLP)[2])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("use", [sw.matmul, lambda x, w: sw.embedding(x[:, 0].astype(int), w)])
def test_a_weight_that_is_used_on_two_meshes(mesh, use):
    grid, w = sw.init_mesh((2, 2)), leaf(np.ones((1, 3)), mesh)
    here = use(sw.zeros((4, 1), mesh, [Shard(0)]), w).sum()
    there = (sw.ones((6, 1), grid, [Shard(0), Shard(0)]) @ w.reshard(None, mesh=grid)).sum()
    (here + there.reshard(None, mesh=mesh)).backward()
    assert_same(w.grad, np.full((1, 3), 6.0 if use is sw.matmul else 10.0))


@pytest.mark.ranks(2)
def test_backward_uses_the_values_of_the_forward_pass(mesh):
    plain, x = np.arange(4.0), sw.shard_tensor(np.arange(4.0), mesh, [Shard(0)])
    w = leaf(np.ones(4), mesh, [Shard(0)])
    grown = np.exp(w)
    loss = (w * x + w * plain + w * w + grown).sum()
    plain[:] = 7
    x += 1
    grown *= 5
    with sw.no_grad():
        w *= 3
    loss.backward()
    assert_same(w.grad, 2 * np.arange(4.0) + 2 + np.e)


@pytest.mark.ranks(2)
def test_in_place_operators_are_differentiated(mesh):
    w = leaf(np.arange(4.0), mesh, [Shard(0)])
    y = w * 2
    y *= w
    y += w
    y[0] = 0
    y.sum().backward()
    assert_same(w.grad, [0.0, 5, 9, 13])


@pytest.mark.ranks(2)
def test_a_gradient_has_its_leafs_dtype(mesh):
    for dtype in (np.float16, sw.bfloat16, np.float32):
        w = leaf(np.ones((3, 2), dtype), mesh)
        (sw.ones((4, 3), mesh, [Shard(0)], dtype=np.float64) @ w).sum().backward()
        assert_same(w.grad, np.full((3, 2), 4, dtype))


def test_no_grad_and_detach_cut_the_history(mesh):
    w = leaf(np.arange(3.0), mesh)
    with sw.no_grad():
        frozen = w * 2
    assert not (frozen.requires_grad or w.detach().requires_grad or (w > 0).requires_grad)
    (w * frozen * w.detach()).sum().backward()
    assert_same(w.grad, [0.0, 2, 8])


def test_a_long_chain_needs_no_recursion(mesh):
    y = w = leaf(1.0, mesh)
    for _ in range(3000):
        y = y + w
    y.backward()
    assert float(w.grad) == 3001


def test_backward_frees_what_it_saved_without_the_garbage_collector(mesh):
    block = np.ones(4)
    saved, w = weakref.ref(block), leaf(np.ones(4), mesh)
    gc.disable()
    try:
        loss = (w * sw.from_local(block, mesh, shape=(4,))).sum()
        del block
        loss.backward(retain_graph=True)
        assert saved() is not None
        loss.backward()
        assert saved() is None
    finally:
        gc.enable()
    assert_same(w.grad, np.full(4, 2.0))


def test_misuse_names_the_fix(mesh):
    w = leaf(np.ones(3), mesh)
    loss = w.sum()
    loss.backward()
    for misuse, message in [
        (loss.backward, "retain_graph"),
        ((w * 2).backward, "sum it first"),
        (lambda: (w * 2).backward(np.ones(4)), r"shape \(4,\)"),
        (w.detach().sum().backward, "requires_grad=True"),
        (lambda: w.__iadd__(1), "no_grad"),
        (lambda: w.__setitem__(0, 1), "no_grad"),
        (lambda: leaf(np.arange(3), mesh), "floating-point"),
        (lambda: setattr(w, "grad", np.ones(2)), r"shape \(2,\)"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            misuse()
    assert_same(w.grad, np.ones(3))
    assert_same(w, np.ones(3))
