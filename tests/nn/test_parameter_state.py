"""A parameter keeps its state through freezing, copying, loading and recomputation."""

import copy
import itertools

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard, nn
from tests.support import assert_same, sample


def set_frozen(model, frozen):
    for tensor in (model.weight, model.bias):
        tensor.requires_grad = not frozen
    return model


@pytest.mark.parametrize("rng", [None, sw.random.default_rng(1)])
def test_copies_of_dropout_draw_their_own_masks(mesh, rng):
    x, layer = sw.ones(20_000, mesh), nn.Dropout(0.5, rng=rng)
    for twin in [copy.deepcopy(layer) for _ in range(3)]:
        x = twin(x)
    assert abs(float((x != 0).mean()) - 0.125) < 0.01


def test_a_deep_copy_keeps_ties_and_shares_no_tensor(mesh):
    model = nn.Linear(2, 2, mesh)
    model.tied, model.itself = model.weight, [model]
    twin = copy.deepcopy(model)
    assert twin.tied is twin.weight is not model.weight
    assert twin.itself[0] is twin


@pytest.mark.ranks(3)
@pytest.mark.parametrize("frozen", [["weight"], ["weight", "bias"]])
def test_frozen_parameters_are_sharded(mesh, frozen):
    model = nn.Linear(6, 3, mesh, dtype=float)
    model.count = sw.zeros(6, mesh)
    weight, bias = model.weight.numpy(), model.bias.numpy()
    for name in frozen:
        getattr(model, name).requires_grad = False
    nn.fully_shard(model, 0)
    assert [tensor.local.size for tensor in (model.weight, model.bias, model.count)] == [6, 1, 6]
    x = sw.shard_tensor(sample((4, 6)), mesh, [Shard(0)], requires_grad=True)
    assert_same(model(x), sample((4, 6)) @ weight + bias)
    set_frozen(model, False)(x).sum().backward()
    assert_same(x.grad, np.ones((4, 3)) @ weight.T)
    assert_same(model.weight.grad, sample((4, 6)).T @ np.ones((4, 3)))
    assert model.weight.grad.local.size == 6


@pytest.mark.parametrize(
    "change",
    [
        lambda model: set_frozen(set_frozen(model, True), False),
        copy.deepcopy,
        lambda model: set_frozen(copy.deepcopy(set_frozen(model, True)), False),
        lambda model: set_frozen(set_frozen(model.astype(np.float32), True).astype(sw.bfloat16), False),
    ],
)
def test_gradients_stay_float32(mesh, change):
    model = change(nn.Linear(1, 1, mesh, dtype=sw.bfloat16))
    model.weight.grad = np.full((1, 1), 256.0)
    for _ in range(44):
        model.weight.sum().backward()
    assert (model.weight.grad.dtype, model.weight.grad.item()) == (np.float32, 300)


@pytest.mark.ranks(2)
def test_freezing_between_forward_and_backward(mesh):
    model = nn.Linear(2, 2, mesh)
    model.bias.sum().backward()
    loss = model.bias.sum() * 2
    assert set_frozen(model, True).bias.grad is None
    nn.parallelize(model, {"weight": [Shard(0)]})
    set_frozen(model, False)
    loss.backward(retain_graph=True)
    assert model.bias.grad.tolist() == [3, 3]
    set_frozen(model, True)
    loss.backward()
    nn.parallelize(model, {"bias": [Shard(0)]})
    assert set_frozen(model, False).bias.grad.local.tolist() == [3]
    set_frozen(model, True).zero_grad()
    assert set_frozen(model, False).bias.grad is None


def trained(mesh, optimizer_class=sw.optim.SGD):
    model = nn.Linear(3, 1, mesh, bias=False, dtype=sw.bfloat16)
    model.load_state_dict({"weight": np.full((3, 1), 8.0)})
    optimizer = optimizer_class(model.parameters(), lr=0.01)
    step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    optimizer.zero_grad()
    model.weight.sum().backward()
    optimizer.step()


def edit(model):
    with model.weight.edit_local() as block:
        block[...] = 2**-7


def load_while_frozen(model):
    model.weight.requires_grad = False
    model.load_state_dict({"weight": np.full((3, 1), 2**-7)})
    model.weight.requires_grad = True


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "write",
    [
        lambda model: model.load_state_dict({"weight": np.full((3, 1), 2**-7)}),
        lambda model: model.weight.fill(2**-7),
        lambda model: model.weight.__imul__(2**-10),
        edit,
        load_while_frozen,
    ],
)
def test_an_outside_write_drops_the_remainder(mesh, write):
    for is_loaded, run in itertools.product([False, True], [step, sw.compile(step)]):
        model, optimizer = trained(mesh)
        if is_loaded:
            optimizer.load_state_dict(optimizer.state_dict())
        with sw.no_grad():
            write(model)
        assert not optimizer.state_dict()["state"]["0"]["remainder"].any()
        optimizer.lr = 0
        run(model, optimizer)
        assert model.weight.numpy().tolist() == [[2**-7]] * 3


@pytest.mark.ranks(2)
def test_loading_in_either_order_a_new_layout_and_planning_keep_the_remainder(mesh):
    def remainder_after_a_step(model, optimizer):
        step(model, optimizer)
        return optimizer.state_dict()["state"]["0"]["remainder"].tolist()

    model, optimizer = trained(mesh, sw.optim.AdamW)
    states = model.state_dict(), optimizer.state_dict()
    sw.explain(lambda: step(model, optimizer))
    nn.fully_shard(model, 0)
    expected = remainder_after_a_step(model, optimizer)
    assert expected == remainder_after_a_step(*trained(mesh, sw.optim.AdamW))
    for order in itertools.permutations(range(2)):
        both = trained(mesh, sw.optim.AdamW)
        step(*both)
        for index in order:
            both[index].load_state_dict(states[index])
        assert remainder_after_a_step(*both) == expected


def test_two_tensors_of_one_name_are_refused(mesh):
    model = nn.Module()
    model.heads = {1: nn.Linear(2, 2, mesh), "1": nn.Linear(2, 2, mesh)}
    with pytest.raises(ValueError, match=r"both named 'heads\.1\.weight'"):
        model.parameters()


class Centering(nn.Module):
    def __init__(self, mesh):
        self.layer = nn.Linear(3, 3, mesh, dtype=float, rng=sw.random.default_rng(0))
        self.mean, self.peak, self.calls, self.scale = sw.zeros(3, mesh), sw.zeros(3, mesh), 0, 1.0
        self.noise, self.rng = None, np.random.default_rng(0)

    def forward(self, x):
        if self.noise is None:
            self.noise = self.rng.normal(size=3)
        h = self.layer(x) * self.scale
        self.calls += 1
        self.mean = 0.9 * self.mean + 0.1 * h.detach().mean(axis=0)
        self.peak += abs(h.detach()).max(axis=0)
        return np.tanh(h * self.calls - self.mean + self.noise) * self.peak


def running_mean(call, x):
    model = Centering(x.mesh)
    (call(model, x) + call(model, x * 2)).sum().backward()
    return model.mean, model.peak, model.layer.weight.grad, x[0] * model.calls


def step_before_backward(call, x):
    model = Centering(x.mesh)
    model.layer.weight.grad = np.ones((3, 3))
    y = call(model.forward, x)
    sw.optim.SGD(model.parameters(), lr=0.5).step()
    model.scale = 5.0
    y.sum().backward()
    return model.layer.weight, model.layer.weight.grad


def changing_list(call, x):
    features, mask = [x * 1], np.ones(3)
    for _ in range(3):
        features.append(call(lambda parts, mask: np.sin(sw.add_n(parts)) * mask, features, mask))
        mask *= 2
    features[0] *= 3
    sw.add_n(features).sum().backward()
    return ()


def changing_closure(call, x):
    state, h = {"sum": x.detach() * 0}, x

    def layer(h):
        state["sum"] = state["sum"] + h.detach()
        return np.sin(h * factor + state["sum"])

    for factor in (1, 2, 3):  # noqa: B007
        h = call(layer, h)
    h.sum().backward()
    return (state["sum"],)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("program", [running_mean, step_before_backward, changing_list, changing_closure])
def test_recomputation_changes_no_result(mesh, program):
    def results(program, call):
        x = sw.shard_tensor(sample((4, 3)), mesh, [Shard(0)], requires_grad=True)
        return [*program(call, x), x.grad]

    expected = results(program, lambda function, *args: function(*args))
    for run in (program, sw.compile(program)):
        for found, plain in zip(results(run, nn.recompute), expected, strict=True):
            assert_same(found, plain.numpy())


def test_recomputation_refuses_a_changed_parameter_that_it_could_not_keep(mesh):
    w, x = (sw.ones(3, mesh, requires_grad=True) for _ in range(2))
    hidden = itertools.repeat(w)
    y = nn.recompute(lambda x: x * next(hidden), x)
    with sw.no_grad():
        w *= 2
    with pytest.raises(sw.ShardwiseError, match="has changed"):
        y.sum().backward()
