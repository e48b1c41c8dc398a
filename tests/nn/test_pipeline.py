"""Stages that pass tuples, micro-batches of uneven weight, and what a stage keeps and waits for."""

import weakref
from functools import partial

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard, nn
from shardwise.comm.settings import settings
from shardwise.comm.world import world
from shardwise.errors import ArgumentError, DTypeError
from tests.launch.jobs import eventually
from tests.support import assert_same, sample, slow

X, WEIGHTS = sample((9, 2)), [sample((2, 2), seed=seed) for seed in (1, 2, 3)]
LABELS = np.array([0, 1, 1, -100, -100, 0, -100, 1, 0])
# From record_pipeline.py, with torch 2.13.
TORCH_LOSS = 0.8756710076921199
TORCH_GRADIENTS = [
    [[0.736964169725, 0.008999532684], [0.301586871359, 0.011314228346]],
    [[0.106545123952, 0.009187374058], [0.157738826734, -0.003423340284]],
    [[0.067360620229, -0.067360620229], [0.029642947989, -0.029642947989]],
]


def stage_meshes(stages):
    size = sw.world_size()
    if size == 4:
        return [sw.ProcessMesh([0, 1] if stage % 2 == 0 else [2, 3], ["dp"]) for stage in range(stages)]
    return [sw.ProcessMesh([stage % size], ["dp"]) for stage in range(stages)]


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize(("overlap", "wrap"), [(False, partial), (True, partial), slow(True, sw.compile)])
def test_tuples_and_weights_give_torchs_loss_and_gradients_for_the_whole_batch(overlap, wrap, monkeypatch):
    monkeypatch.setattr(settings, "overlap", overlap)
    meshes = stage_meshes(3)
    first, second, third = weights = [
        sw.shard_tensor(weight, mesh, requires_grad=True)
        for weight, mesh in zip(WEIGHTS, meshes, strict=True)
    ]

    def begin(x):
        hidden = np.tanh(x @ first)
        return hidden, np.sin(hidden), hidden > 0, np.cos(hidden), "a plain value"

    def go_on(state):
        hidden, skipped, gate, _, text = state
        assert text == "a plain value" and gate.mesh == meshes[1] and not gate.requires_grad
        return np.tanh(hidden @ second) * gate, skipped

    pipeline = nn.Pipeline(list(zip(meshes, [begin, go_on, lambda pair: sum(pair) @ third], strict=True)))
    # The second micro-batch has no label that counts, and the third is shorter than its mesh.
    cuts = [3, 5, 6]
    inputs = [sw.shard_tensor(part, meshes[0], [Shard(0)]) for part in np.split(X, cuts)]
    targets = np.split(LABELS, cuts)
    counts = [np.count_nonzero(labels >= 0) for labels in targets]
    loss = wrap(pipeline.backward)(inputs, targets, sw.cross_entropy, weights=counts)
    assert_same(loss, TORCH_LOSS)
    for weight, gradient in zip(weights, TORCH_GRADIENTS, strict=True):
        assert_same(weight.grad, gradient)
    assert_same(sw.cross_entropy(pipeline(sw.shard_tensor(X, meshes[0])), LABELS), TORCH_LOSS)


@pytest.mark.parametrize(("stages", "batches"), [(1, 3), (2, 1), (4, 9)])
def test_a_stage_with_k_after_it_keeps_k_plus_one_micro_batches(stages, batches, mesh):
    w = sw.ones(3, mesh, requires_grad=True)
    seen, most, order = [[] for _ in range(stages)], [0] * stages, []

    def run(stage, x):
        hidden = np.tanh(x * w)
        seen[stage].append(weakref.ref(hidden._block))
        most[stage] = max(most[stage], sum(block() is not None for block in seen[stage]))
        order.append((stage + len(seen[stage]), stage))
        return hidden + 1

    pipeline = nn.Pipeline([(mesh, partial(run, stage)) for stage in range(stages)])
    pipeline.backward([np.ones(3)] * batches, [None] * batches, lambda output, _: output.sum())
    assert most == [min(stages - stage, batches) for stage in range(stages)]
    # Stages that share a generator draw in this order, so it is part of what a seed means.
    assert order == sorted(order)


@pytest.mark.ranks(2)
def test_a_stage_goes_on_before_its_result_is_received(monkeypatch):
    monkeypatch.setattr(settings, "overlap", True)
    meshes, comm, calls = stage_meshes(2), world().comm.Dup(), []

    def begin(x):
        calls.append(x)
        if len(calls) == 2 and sw.rank() == 0:
            comm.send("the second micro-batch has begun", 1)
        if len(calls) == 1 and sw.rank() == 1:
            eventually(comm.iprobe)
            comm.recv()
        return x * w

    w = sw.ones(3, meshes[0], requires_grad=True)
    pipeline = nn.Pipeline([(meshes[0], begin), (meshes[1], np.square)])
    with sw.comm_log() as log:
        pipeline.backward([np.ones(3)] * 2, [None] * 2, lambda output, _: output.sum())
    comm.Free()
    assert [event.bytes_received for event in log.events] == [[0, 24, 0, 24], [24, 0, 24, 0]][sw.rank()]
    assert_same(w.grad, np.full(3, 2.0))


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, np.nan], [1, np.inf], ["a", "b"], 3])
def test_bad_weights_are_refused_before_any_work(weights, mesh):
    with pytest.raises(ArgumentError, match="one for each micro-batch"):
        nn.Pipeline([(mesh, pytest.fail)]).backward([0, 0], [0, 0], pytest.fail, weights)


@pytest.mark.parametrize("result", [None, (), (1, 2), np.ones(2)])
def test_a_stage_must_return_tensors(result, mesh):
    with pytest.raises(DTypeError, match="stage 0 returned"):
        nn.Pipeline([(mesh, lambda _: result)])(0)
