"""Optimizers against their textbook updates in NumPy."""

import numpy as np
import pytest

import shardwise as sw
from shardwise import Replicate, Shard
from shardwise.optim import SGD, AdamW, clip_grad_norm, gradients
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes

pytestmark = pytest.mark.ranks(1, 3, 4)


def adamw_steps(w, grads, lr=0.1, decay=0.01):
    mean = square = 0
    for step, grad in enumerate(grads, 1):
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        w = w * (1 - lr * decay) - lr * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return w


def sgd_steps(w, grads, lr=0.1, momentum=0.0, weight_decay=0.0, nesterov=False):
    velocity = 0
    for grad in grads:
        grad = grad + weight_decay * w
        velocity = momentum * velocity + grad
        w = w - lr * (grad + momentum * velocity if nesterov else velocity)
    return w


def give(w, grad):
    """A gradient that is partial wherever `w` is replicated."""
    attr = w.dist_attr
    w.grad = distribute(grad, attr.with_partial(set(range(w.mesh.ndim)) - set(attr.sharded_dims)))


CASES = [
    (AdamW, adamw_steps, {}),
    (SGD, sgd_steps, {}),
    (SGD, sgd_steps, {"momentum": 0.9, "weight_decay": 0.1}),
    (SGD, sgd_steps, {"momentum": 0.5, "nesterov": True}),
]


@pytest.mark.parametrize("small_bytes", [1, 2**20])
@pytest.mark.parametrize(("kind", "reference", "options"), CASES)
def test_every_layout_takes_the_textbook_step(kind, reference, options, small_bytes, monkeypatch):
    monkeypatch.setattr(gradients, "SMALL_BYTES", small_bytes)
    for mesh in world_meshes():
        layouts = [(shape, attr) for shape in [(5, 2), ()] for attr in all_layouts(mesh, len(shape), None)]
        params = [
            distribute(sample(shape), attr, True) for shape, attr in layouts if shape or small_bytes > 1
        ]
        optimizer = kind(params, 0.1, **options)
        for step in range(3):
            for w in params:
                give(w, sample(w.shape, seed=step + 1))
            optimizer.step()
        for w, (shape, attr) in zip(params, layouts, strict=False):
            assert w.dist_attr is attr
            grads = [sample(shape, seed=step + 1) for step in range(3)]
            assert_same(w, reference(sample(shape), grads, **options))


@pytest.mark.parametrize(("kind", "reference", "options"), CASES)
def test_large_blocks_are_updated_in_place(kind, reference, options, mesh):
    start, grads = sample((700, 200), np.float32), [sample((700, 200), np.float32, seed) for seed in (1, 2)]
    w = sw.shard_tensor(start, mesh, [Shard(0)], requires_grad=True)
    optimizer, before = kind([w], 0.1, **options), w.detach()
    addresses = []
    for grad in grads:
        w.grad = grad
        optimizer.step()
        addresses.append(w.local.ctypes.data)
    assert addresses[0] == addresses[1]
    assert_same(w, reference(start, grads, **options))
    assert_same(before, start)


@pytest.mark.ranks(3, 4)
def test_small_gradients_share_one_allreduce_and_large_ones_split_the_state(mesh):
    params = [sw.ones(shape, mesh, requires_grad=True) for shape in [(3,), (4, 5), (), (480, 100)]]
    optimizer = AdamW(params)
    for w in params:
        give(w, sample(w.shape))
    with sw.comm_log() as log:
        optimizer.step()
    assert log.counts == {"all_reduce": 1, "reduce_scatter": 1, "all_gather": 1}
    assert optimizer.state_dict()["state"]["3"]["mean"].local.shape == (480 // mesh.size(), 100)


@pytest.mark.ranks(3)
def test_updating_a_part_of_a_replicated_weight_spares_its_other_names(mesh):
    start = sample((480, 100))
    w = sw.shard_tensor(start, mesh, requires_grad=True)
    optimizer, before, row = AdamW([w], 0.1), w.detach(), w[0]
    for _ in range(2):
        give(w, start)
        optimizer.step()
    assert_same(w, adamw_steps(start, [start] * 2))
    assert_same(before, start)
    assert_same(row, start[0])


def test_bfloat16_keeps_updates_that_are_below_its_precision(mesh):
    w = sw.ones(5, mesh, [Shard(0)], dtype=sw.bfloat16, requires_grad=True)
    optimizer = SGD([w], 2.0**-12)
    w.grad = np.ones(5, sw.bfloat16)
    for _ in range(64):
        optimizer.step()
    np.testing.assert_array_equal(w.numpy(), np.full(5, 1 - 2.0**-6, sw.bfloat16))


def test_state_continues_on_another_mesh(mesh):
    grads = [sample((5, 3), seed=seed) for seed in range(4)]
    w = sw.shard_tensor(sample((5, 3)), mesh, [Shard(1)], requires_grad=True)
    first = AdamW({"w": w}, 0.1)
    for grad in grads[:2]:
        give(w, grad)
        first.step()
    saved, other = first.state_dict(), sw.ProcessMesh(mesh.ranks[-2:])
    v = sw.shard_tensor(w.numpy(), other, [Shard(0)], requires_grad=True)
    first.step()
    second = AdamW({"w": v}, 5.0)
    second.load_state_dict(saved)
    for grad in grads[2:]:
        v.grad = grad
        second.step()
    assert_same(v, adamw_steps(sample((5, 3)), grads))


@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_clipping_spans_layouts_and_meshes(max_norm):
    meshes = [*world_meshes(), sw.ProcessMesh([sw.world_size() - 1])]
    params = [distribute(sample((3, 2)), attr, True) for m in meshes for attr in all_layouts(m, 2, None)]
    assert_same(clip_grad_norm(params, max_norm), 0.0)
    grads = [sample((3, 2), seed=seed) for seed in range(len(params))]
    for w, grad in zip(params, grads, strict=True):
        give(w, grad)
    norm = np.linalg.norm(grads)
    assert_same(clip_grad_norm(params, max_norm), norm)
    for w, grad in zip(params, grads, strict=True):
        assert_same(w.grad, grad * min(1, max_norm / (norm + 1e-6)))


@pytest.mark.ranks(1)
def test_mistakes_are_named(mesh):
    w = sw.ones(3, mesh, [Replicate()], requires_grad=True)
    for call, message in [
        (lambda: SGD([], 0.1), "no parameters"),
        (lambda: SGD([np.ones(3)], 0.1), "not a DistTensor"),
        (lambda: SGD([w * 2], 0.1), "computed from other"),
        (lambda: SGD([w], -0.1), "lr must"),
        (lambda: AdamW([w], betas=(0.9, 1.0)), "betas"),
        (lambda: AdamW([w]).load_state_dict(SGD([w]).state_dict()), "not the state_dict"),
        (lambda: AdamW([w]).load_state_dict(AdamW({"v": w}).state_dict()), "other parameters"),
        (lambda: SGD([w]).load_state_dict(SGD([w], momentum=0.9).state_dict()), "momentum"),
        (lambda: AdamW([w]).load_state_dict(AdamW([sw.ones(4, mesh)]).state_dict()), "shape"),
        (lambda: clip_grad_norm([], 1.0), "no parameters"),
        (lambda: clip_grad_norm([w], -1.0), "negative"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            call()
