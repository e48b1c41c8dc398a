"""What a mixture of experts sends. Its values and gradients are in the op table."""

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from tests.support import assert_same, sample, slow

pytestmark = pytest.mark.ranks(4)
TOKENS, WIDTH = 512, 64
X = sample((TOKENS, WIDTH), np.float32)


def experts(mesh, spread, top_k=2, **options):
    layer = sw.nn.MixtureOfExperts(WIDTH, 16, 8, mesh, top_k, rng=sw.random.Generator(0), **options)
    return sw.nn.parallelize(layer, {"up": [Shard(0)], "down": [Shard(0)]} if spread else {})


@pytest.mark.parametrize("top_k", [1, 2])
def test_two_all_to_alls_each_way_carry_each_token_once_to_a_rank(mesh, top_k):
    layer, x = experts(mesh, True, top_k), sw.shard_tensor(X, mesh, [Shard(0)], requires_grad=True)
    with sw.comm_log() as forward:
        y = layer(x)
    with sw.comm_log() as backward:
        y.backward(y.detach())
    owners = np.argsort(-X @ layer.router.numpy())[:, :top_k] // 2
    visits = (owners[..., None] == np.arange(4)).any(axis=1).reshape(4, -1, 4).sum(axis=1)
    rows = visits[sw.rank()].sum() + visits[:, sw.rank()].sum() - 2 * visits[sw.rank(), sw.rank()]
    for log in (forward, backward):
        assert log.counts == {"all_to_all": 2}
        assert 1 <= log.bytes_received / (rows * WIDTH * 4) < 1.05
    assert y.placements == layer.up.grad.placements == (Shard(0),)
    assert np.abs(layer.router.grad.numpy()).max() > 0
    assert sw.explain(layer, x).bytes_received == pytest.approx(forward.bytes_received, 0.3)


def test_no_token_is_dropped_when_all_choose_the_same_experts(mesh):
    x = np.abs(X[:1]) + X / 100
    expected = experts(mesh, False)(x).numpy()
    assert np.abs(expected).max(axis=1).min() > 0
    assert_same(experts(mesh, True)(sw.shard_tensor(x, mesh, [Shard(0)])), expected)


def test_the_balancing_loss_is_one_for_an_indifferent_router_and_more_for_a_biased_one(mesh):
    layer = experts(mesh, True)
    assert float(layer.balancing_loss(np.zeros_like(X))) == pytest.approx(1)
    assert float(layer.balancing_loss(np.tile(9 * X[:1], (8, 1)))) > 2


@pytest.mark.parametrize("how", ["compiled", slow("fully sharded"), slow("recomputed")])
def test_training_matches_one_rank(mesh, how):
    results = []
    for is_spread in (False, True):
        layer = experts(mesh, is_spread and how != "fully sharded", dtype=np.float64)
        if is_spread and how == "fully sharded":
            sw.nn.fully_shard(layer, 0)
        optimizer = sw.optim.SGD(layer.parameters(), 0.5)
        forward = (
            (lambda x, layer=layer: sw.nn.recompute(layer, x)) if is_spread and how == "recomputed" else layer
        )

        def step(x, layer=layer, forward=forward, optimizer=optimizer):
            optimizer.zero_grad()
            (((forward(x) - x) ** 2).mean() + 0.1 * layer.balancing_loss(x)).backward()
            optimizer.step()

        run = sw.compile(step) if is_spread and how == "compiled" else step
        for seed in range(2):
            run(sw.shard_tensor(sample((3, 5, WIDTH), seed=seed), mesh, [Shard(1)] if is_spread else None))
        results.append(list(layer.parameters()))
    for expected, found in zip(*results, strict=True):
        assert_same(found, expected.numpy())


def test_half_precision_and_bad_arguments(mesh):
    x = sw.shard_tensor(X[:9].astype(sw.bfloat16), mesh, [Shard(0)])
    assert_same(experts(mesh, True, dtype=sw.bfloat16)(x), experts(mesh, False, dtype=sw.bfloat16)(x).numpy())
    with pytest.raises(ValueError, match="top_k"):
        experts(mesh, False, 9)
    with pytest.raises(ValueError, match="width 64"):
        experts(mesh, False)(X[:, :3])
