"""Modules, tables of placements and full sharding."""

import numpy as np
import pytest

import shardwise as sw
from shardwise import Replicate, Shard, nn
from tests.support import assert_same, sample, world_meshes


class Own(nn.Module):
    """A user's model: bare tensors, a tie, a frozen tensor, and layers in containers."""

    def __init__(self, mesh):
        self.w = sw.shard_tensor(sample((24, 5)), mesh, requires_grad=True)
        self.tied = self.w
        self.scale = sw.shard_tensor(np.float64(2), mesh, requires_grad=True)
        self.frozen = sw.shard_tensor(sample(5), mesh)
        self.parts = {"last": [nn.Linear(24, 2, mesh, dtype=float, rng=sw.random.default_rng(0))]}
        self.parts["last"][0].owner = self

    def forward(self, x):
        self.kept = np.tanh(x @ self.w + self.frozen) * self.scale
        return self.parts["last"][0](self.kept @ self.tied.T)


NAMES = ["w", "scale", "parts.last.0.weight", "parts.last.0.bias"]


def test_parameters_and_state_list_each_tensor_once(mesh):
    model = Own(mesh)
    model(sample((3, 24)))
    assert [name for name, _ in model.named_parameters()] == NAMES
    assert set(model.state_dict()) == {*NAMES, "frozen"}


@pytest.mark.ranks(3)
def test_loading_keeps_layouts_dtypes_and_ties(mesh):
    model = nn.parallelize(Own(mesh), {"tied": [Shard(1)]})
    state = {name: sample(x.shape, np.float32, 1) for name, x in model.state_dict().items()}
    model.load_state_dict({**state, "frozen": sw.shard_tensor(state["frozen"], sw.ProcessMesh([1]))})
    assert model.tied is model.w and list(model.w.placements) == [Shard(1)] and model.w.requires_grad
    for name, value in model.state_dict().items():
        assert_same(value, state[name].astype(float))


def test_a_refused_state_changes_nothing(mesh):
    model = Own(mesh)
    state = {name: np.zeros(x.shape) for name, x in model.state_dict().items()}
    for wrong, message in [
        ({**state, "v": 1}, "has v"),
        ({}, "lacks w"),
        ({**state, "frozen": [1]}, "shape"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            model.load_state_dict(wrong)
    assert_same(model.w, sample((24, 5)))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"parts.*.wieght": [Shard(0)]}, "matches nothing.*parts.last.0.weight"),
        ({"w:output": [Shard(0)]}, "matches nothing"),
        ({"*.bias": [Shard(1)]}, "does not fit parts.last.0.bias"),
        ({"w": {"tp": Shard(0)}}, "no dim 'tp'"),
    ],
)
def test_a_refused_table_changes_nothing(entry, message, mesh):
    model = Own(mesh)
    with pytest.raises(sw.ShardwiseError, match=message):
        nn.parallelize(model, {"tied": [Shard(0)], **entry})
    assert list(model.w.placements) == [Replicate()]


def trained(model, mesh):
    optimizer = sw.optim.AdamW(model.parameters(), 0.1)
    x = sw.shard_tensor(sample((5, 24), seed=3), mesh, {0: Shard(0)})
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(2):
            (model(x) ** 2).mean().backward()
        optimizer.step()
    return optimizer


@pytest.mark.ranks(2, 3, 4)
def test_fully_sharded_training_keeps_one_part_a_rank():
    plain = Own(sw.ProcessMesh([0]))
    trained(plain, plain.w.mesh)
    for mesh in world_meshes():
        model = nn.parallelize(Own(mesh), {"w": {1: Shard(1)}} if mesh.ndim > 1 else {})
        state = trained(nn.fully_shard(model, 0), mesh).state_dict()["state"]
        assert {len(x.local) for x in (model.w, model.w.grad, *state["0"].values())} == {24 // mesh.size(0)}
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert_same(ours, theirs.numpy(everywhere=True))


@pytest.mark.ranks(3)
def test_a_fully_sharded_weight_is_gathered_twice_and_its_gradient_scattered(mesh):
    layer = nn.fully_shard(nn.Linear(6, 300, mesh, bias=False), 0)
    x = sw.ones((3, 6), mesh, [Shard(0)], dtype=np.float32, requires_grad=True)
    with sw.comm_log() as log:
        layer(x).sum().backward()
        sw.optim.SGD(layer.parameters()).step()
    assert [event.kind for event in log.events] == ["all_gather", "all_gather", "reduce_scatter"]


@pytest.mark.ranks(3)
def test_data_parallel_micro_batches_send_nothing(mesh):
    model, x = Own(mesh), sw.shard_tensor(sample((5, 24)), mesh, [Shard(0)])
    with sw.comm_log() as log:
        for _ in range(3):
            (model(x) ** 2).mean().backward()
        assert not log.events
        sw.optim.AdamW(model.parameters()).step()
    assert log.counts == {"all_reduce": 1}


@pytest.mark.ranks(3)
def test_unfilled_layers_take_no_memory_and_initialize_alike_in_any_layout(mesh):
    with nn.unfilled():
        huge, small = nn.Linear(10**6, 10**6, mesh), nn.Linear(7, 5, mesh)
    assert nn.fully_shard(huge, 0).weight.local.strides == (0, 0)
    nn.initialize(nn.parallelize(small, {"*": [Shard(-1)]}), sw.random.default_rng(4))
    assert_same(small.weight, nn.Linear(7, 5, mesh, rng=sw.random.default_rng(4)).weight.numpy())
    assert 0.5 < np.abs(small.weight.numpy()).max() * 7**0.5 <= 1


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("sharded", "kinds"), [(False, set()), (True, {"reduce_scatter"})])
def test_widening_a_bfloat16_gradient_takes_no_allreduce(sharded, kinds, mesh):
    layer = nn.Linear(3, (3, 2), mesh, dtype=sw.bfloat16)
    y = (nn.fully_shard(layer, 0) if sharded else layer)(sw.ones((4, 3), mesh, [Shard(0)], dtype=sw.bfloat16))
    with sw.comm_log() as log:
        y.backward(np.ones_like(y))
    assert set(log.counts) == kinds
    assert_same(layer.weight.grad, np.full((3, 3, 2), 4, np.float32))


def test_bfloat16_parameters_accumulate_gradients_in_float32(mesh):
    layer = nn.Linear(1, 1, mesh).astype(sw.bfloat16)
    for _ in range(300):
        layer(np.ones((1, 1), sw.bfloat16)).backward()
    assert layer.weight.dtype == sw.bfloat16
    assert_same(layer.weight.grad, np.full((1, 1), 300, np.float32))
    assert_same(layer.bias.grad, np.full(1, 300, np.float32))
