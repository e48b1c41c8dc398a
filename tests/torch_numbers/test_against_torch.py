"""What a training script expects, against numbers that record.py took from torch."""

import functools
import json

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard, nn
from shardwise.optim import SGD, AdamW
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes
from tests.torch_numbers import cases

TORCH = json.loads(cases.RECORDED.read_text())


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", cases.LOSSES)
def test_cross_entropy(name):
    rng = np.random.default_rng(list(name.encode()))
    # The second row is ignored.
    values = np.where(np.arange(5)[:, None] == 1, np.nan, cases.LOGITS)
    for mesh in world_meshes():
        for layout in rng.choice(list(all_layouts(mesh, 2)), 2, replace=False):
            logits, options = distribute(values, layout, requires_grad=True), dict(cases.LOSSES[name])
            labels = distribute(cases.LABELS, rng.choice(list(all_layouts(mesh, 1, None))))
            if "weight" in options and mesh.ndim > 1:
                options["weight"] = sw.shard_tensor(cases.WEIGHT, mesh, [Shard(0)] * 2)
            loss = sw.cross_entropy(logits, labels, **options)
            loss.sum().backward()
            assert_same(loss, TORCH[name]["loss"])
            assert_same(logits.grad, TORCH[name]["gradient"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [np.float32, sw.bfloat16])
def test_smoothing_and_weights_add_no_transfer_and_keep_the_dtype(mesh, dtype):
    name = "smoothed and weighted, mean"
    logits = sw.shard_tensor(cases.LOGITS.astype(dtype), mesh, [Shard(1)], requires_grad=True)
    with sw.comm_log() as log:
        loss = sw.cross_entropy(logits, cases.LABELS, **cases.LOSSES[name])
        loss.backward()
    assert log.counts == {"all_reduce": 2}
    assert_same(loss, np.array(TORCH[name]["loss"], dtype))
    assert_same(logits.grad, np.array(TORCH[name]["gradient"], dtype))


def parameters(mesh):
    return [sw.shard_tensor(array, mesh, [Shard(0)], requires_grad=True) for array in cases.PARAMS]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrap", [lambda step: step, sw.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", cases.GROUPS)
def test_groups_follow_their_own_settings_also_across_a_checkpoint(mesh, name, wrap, tmp_path):
    params = parameters(mesh)
    for half in range(2):
        optimizer = cases.optimizer(sw.optim, name, params)
        if half:
            optimizer.load_state_dict(sw.load(tmp_path / "state", mesh))
        step = wrap(functools.partial(cases.step, optimizer, params))
        sw.explain(step)
        for _ in range(cases.STEPS // 2):
            step()
        sw.save(tmp_path / "state", optimizer.state_dict())
    for param, expected in zip(params, TORCH[name], strict=True):
        assert_same(param, expected)


def test_a_group_follows_the_optimizer_until_it_has_its_own_setting(mesh):
    a, b, c = parameters(mesh)
    optimizer = AdamW([{"params": {"a": a}, "name": "first"}, {"params": [b, c], "lr": 0.5}], lr=0.1)
    optimizer.lr = 0.2
    first, second = optimizer.param_groups
    assert (first["lr"], second["lr"], first["name"]) == (0.2, 0.5, "first") and first["params"][0] is a
    del second["lr"]
    assert second["lr"] == 0.2 and list(optimizer.state_dict()["steps"]) == ["a", "1", "2"]


def test_a_state_without_groups_keeps_its_form_and_loads_into_groups(mesh):
    params = parameters(mesh)
    state = AdamW(params, lr=0.3).state_dict()
    assert set(state) == {"settings", "steps", "state"}
    optimizer = cases.optimizer(sw.optim, "AdamW", params)
    optimizer.load_state_dict(state)
    assert [group["lr"] for group in optimizer.param_groups] == [0.3, 0.02]


def test_bad_input_is_named(mesh):
    a, b, _ = parameters(mesh)
    two = SGD([{"params": a}, {"params": b}])
    for call, message in [
        (lambda: SGD([{"params": [a, b]}, {"params": a}]), "in two groups"),
        (lambda: SGD([{"params": a}, b]), "list of dicts"),
        (lambda: SGD([{"lr": 1}]), "list of dicts"),
        (lambda: SGD([{"params": a, "betas": (0, 0)}]), "no setting 'betas'"),
        (lambda: SGD([{"params": a, "lr": -1}]), "lr must"),
        (lambda: two.param_groups[0].update(lr="fast"), "lr must"),
        (lambda: two.param_groups[0].update(params=[b]), "fixed"),
        (lambda: SGD([a, b]).load_state_dict(two.state_dict()), "other parameter groups"),
        (lambda: sw.cross_entropy(a, [0, 1, 0], label_smoothing=1.5), "between 0 and 1"),
        (lambda: sw.cross_entropy(a, [0, 1, 0], weight=[1.0]), "each of the 2 classes"),
        (lambda: sw.cross_entropy(a, [0, 1, 0], weight=b[:2]), "no gradient"),
        (lambda: nn.reduce_gradients_as([a], int), "floating-point"),
        (lambda: nn.reduce_gradients_as([], np.float16), "no parameters"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            call()
    assert two.param_groups[0]["lr"] == 1e-3


def stepped(inputs, slopes, dtype, is_sharded, wrap):
    """A weight of zeros after a step that subtracts its gradient, and the bytes of the reduction."""
    mesh = sw.init_mesh((2,), ("dp",))
    weight = sw.zeros((inputs.shape[1], slopes.shape[1]), mesh, dtype=np.float32, requires_grad=True)
    nn.reduce_gradients_as(nn.fully_shard([weight]) if is_sharded else [weight], dtype)
    x, g = (sw.shard_tensor(array, mesh, [Shard(0)]) for array in (inputs, slopes))
    optimizer = SGD([weight], 1.0)

    def step():
        (x @ weight).backward(g / g.size)
        optimizer.step()

    with sw.comm_log() as log:
        wrap(step)()
    assert weight.grad.dtype == np.float32
    return -weight.numpy(), sum(event.bytes_received for event in log.events if "reduce" in event.kind)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrap", [lambda step: step, sw.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_gradients_are_reduced_in_the_chosen_dtype(is_sharded, wrap):
    (narrow, few), (wide, many) = (
        stepped(cases.INPUTS, cases.SLOPES, dtype, is_sharded, wrap) for dtype in (np.float16, None)
    )
    assert narrow.tolist() == TORCH["float16 reduction"] != wide.tolist() and 2 * few == many


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrap", [lambda step: step, sw.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_large_gradient_travels_as_bfloat16(is_sharded, wrap):
    inputs, slopes = (sample((2, 256), np.float32, seed) for seed in (0, 1))
    found, sent = stepped(inputs, slopes, sw.bfloat16, is_sharded, wrap)
    first, second = (
        np.outer(x, g / slopes.size).astype(sw.bfloat16) for x, g in zip(inputs, slopes, strict=True)
    )
    np.testing.assert_array_equal(found, (first + second).astype(np.float32))
    assert sent == first.nbytes // (1 + is_sharded)
