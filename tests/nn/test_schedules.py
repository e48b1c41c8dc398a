"""Recomputation and pipelines change when work is done, and never its result."""

import weakref

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Shard, nn
from tests.support import assert_same, distribute, sample


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("placement", [Shard(0), Partial()])
def test_nested_recomputation_repeats_dropout_and_gives_the_same_gradients(placement, mesh):
    def run(call):
        rng = sw.random.default_rng(0)
        x = distribute(sample((5, 4)), sw.zeros((5, 4), mesh, [placement]).dist_attr, True)
        w = sw.shard_tensor(sample((4, 4)), mesh, requires_grad=True)
        outside = np.cos(w)

        def inner(h):
            return sw.dropout(np.tanh(h @ w), 0.5, rng=rng)

        def outer(h, scale):
            h = call(inner, sw.dropout(h, 0.5, rng=rng)) @ outside
            return {"used": (inner(h) * scale, h), "unused": np.exp(h)}

        h = x * 1
        first, second = call(outer, h, scale=3)["used"]
        h += 1
        loss = (first * second).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return x.grad.numpy(), w.grad.numpy(), rng.state

    plain, again = run(lambda f, *args, **options: f(*args, **options)), run(nn.recompute)
    np.testing.assert_allclose(again[0], plain[0])
    np.testing.assert_allclose(again[1], plain[1])
    assert again[2] == plain[2]


def test_recomputation_frees_activations_and_runs_once_more(mesh):
    x, seen = sw.ones(3, mesh, requires_grad=True), []

    def function(x):
        hidden = np.exp(x)
        seen.append(weakref.ref(hidden._block))
        return np.sin(hidden)

    y = nn.recompute(function, x)
    assert [block() for block in seen] == [None]
    y.sum().backward()
    assert [block() for block in seen] == [None, None]
    assert_same(x.grad, np.full(3, np.e * np.cos(np.e)))


def test_a_function_that_changes_its_ops_is_refused(mesh):
    functions = iter([np.exp, np.sin])
    y = nn.recompute(lambda x: next(functions)(x), sw.ones((), mesh, requires_grad=True))
    with pytest.raises(sw.ShardwiseError, match="other ops"):
        y.backward()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("first_frozen", [False, True])
def test_pipeline_gives_the_gradient_of_the_mean_loss(first_frozen):
    def layers(meshes):
        rng = sw.random.default_rng(0)
        return [nn.Linear(3, 3, mesh, dtype=float, rng=rng) for mesh in meshes]

    x, y = sample((8, 3)), sample((8, 3), seed=1)
    whole = layers([sw.init_mesh()] * 3)
    expected = ((whole[2](whole[1](whole[0](x))) - y) ** 2).mean()
    expected.backward()
    staged = layers([sw.ProcessMesh([rank]) for rank in range(3)])
    for param in staged[0].parameters():
        param.requires_grad = not first_frozen
    pipeline = nn.Pipeline([(layer.weight.mesh, layer) for layer in staged])
    with sw.comm_log() as log:
        loss = pipeline.backward(np.split(x, 4), np.split(y, 4), lambda out, y: ((out - y) ** 2).mean())
    assert log.bytes_received == x.nbytes * [not first_frozen, 2, 1][sw.rank()]
    assert_same(loss, expected.numpy())
    for ours, theirs in list(zip(staged, whole, strict=True))[first_frozen:]:
        assert_same(ours.weight.grad, theirs.weight.grad.numpy())
