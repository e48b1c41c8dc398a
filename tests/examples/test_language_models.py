"""Tiny GPT-2 and Llama models, under every kind of parallelism. Nothing is downloaded."""

import functools

import numpy as np
import pytest
from safetensors.numpy import load_file

import shardwise as sw
from shardwise.examples.gpt2 import GPT2
from shardwise.examples.language import (
    Config,
    export,
    generate,
    load_pretrained,
    resume,
    save_run,
    spread,
    train_step,
)
from shardwise.examples.llama import Llama
from tests.examples import reference_decoder as reference
from tests.support import assert_same, slow

FAMILIES = {"gpt2": GPT2, "llama": Llama}
TOKENS = np.random.default_rng(1).integers(0, 23, (6, 6))
DIMS = ("pp", "dp", "tp")
SEQUENCE, SHARDED = {"sequence_parallel": True}, {"fully_sharded": True}

PLANS = {
    "alone": ((1, 1, 1), {}),
    "data": ((1, 4, 1), {}),
    "tensor": ((1, 1, 4), {}),
    "sequence": ((1, 1, 2), SEQUENCE),
    "sharded": ((1, 3, 1), SHARDED),
    "pipeline": ((3, 1, 1), {}),
    "sharded sequence": ((1, 2, 2), SEQUENCE | SHARDED),
    "pipeline tensor": ((2, 1, 2), {}),
    "context": ((1, 1, 4, 1), {}),
    "context sequence": ((1, 1, 2, 2), SEQUENCE),
    "context sharded": ((1, 2, 2, 1), SHARDED),
    "pipeline context": ((2, 1, 2, 1), {}),
    "pipeline sharded": ((2, 2, 1), SHARDED),
}
QUICK_PLANS = "sharded sequence", "pipeline tensor"
CURVES = {}
"""Each family's losses on one rank."""


def mesh_of(shape):
    """On the last ranks of the job; the others only follow along."""
    dims = DIMS if len(shape) == 3 else ("pp", "dp", "cp", "tp")
    return sw.ProcessMesh(np.arange(sw.world_size())[-np.prod(shape) :].reshape(shape), dims)


@pytest.fixture
def load(tmp_path):
    """Each rank publishes a copy of its own, so none waits for another."""

    def load(kind, mesh, changes=(), dtype=np.float64, **options):
        reference.publish(kind, tmp_path / f"{kind}{sw.rank()}", **dict(changes))
        return load_pretrained(FAMILIES[kind], tmp_path / f"{kind}{sw.rank()}", mesh, dtype=dtype, **options)

    return load


def losses(model, steps, optimizer=None):
    optimizer = optimizer or sw.optim.AdamW(model.named_parameters(), 0.01)
    found = [train_step(model, optimizer, TOKENS, micro_batches=2) for _ in range(steps)]
    return [float(loss.numpy(everywhere=True)) for loss in found]


@functools.cache
def greedy_tokens(kind):
    ids = [3, 1, 4]
    for _ in range(4):
        ids.append(
            int(reference.logits(kind, reference.published_weights(kind), np.array([ids]))[0, -1].argmax())
        )
    return ids[3:]


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("plan", [plan if plan in QUICK_PLANS else slow(plan) for plan in PLANS])
@pytest.mark.ranks(4)
def test_parallelism_changes_no_logit_token_or_loss(kind, plan, load):
    shape, options = PLANS[plan]
    model = load(kind, mesh_of(shape), dropout=0.2, **options)
    with sw.no_grad():
        assert_same(
            model.eval()(TOKENS), reference.logits(kind, reference.published_weights(kind), TOKENS), 1e-6
        )
    assert list(generate(model.train(), [3, 1, 4], 4)) == greedy_tokens(kind)
    model.recomputes = len(options) != 1
    if kind not in CURVES:
        CURVES[kind] = losses(load(kind, sw.ProcessMesh([0]), dropout=0.2), 3)
    np.testing.assert_allclose(losses(model, 3), CURVES[kind], rtol=1e-8)


@pytest.mark.parametrize("kind", FAMILIES)
def test_gradient_is_the_slope_of_the_reference_loss(kind, load):
    weights, mesh = reference.published_weights(kind), sw.init_mesh()
    model, rng = load(kind, mesh, dropout=0.0), np.random.default_rng(2)
    sw.cross_entropy(model(TOKENS[:, :-1]), TOKENS[:, 1:]).backward()
    direction = {name: rng.normal(size=value.shape) for name, value in weights.items()}
    params, slope = dict(model.named_parameters()), 0
    for name, targets, transposed in model.sources():
        change = direction.get(name, direction.get(model.prefix + name))
        pieces = np.split(change.T if transposed else change, len(targets), axis=-1)
        for target, piece in zip(targets, pieces, strict=True):
            slope += params[target].grad.numpy().ravel() @ piece.ravel()
    ends = [
        reference.loss(kind, {name: weights[name] + step * direction[name] for name in weights}, TOKENS)
        for step in (1e-6, -1e-6)
    ]
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-5)


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize("later", [(1, 1, 3), (3, 1, 1)])
def test_a_run_saved_on_four_ranks_continues_on_three(later, load, tmp_path):
    model = load("gpt2", sw.init_mesh((1, 2, 2), DIMS), **SHARDED)
    optimizer = sw.optim.AdamW(model.named_parameters(), 0.01)
    losses(model, 2, optimizer)
    save_run(tmp_path / "run", model, optimizer, {"step": 2})
    resumed = load("gpt2", mesh_of(later))
    continued = sw.optim.AdamW(resumed.named_parameters())
    assert resume(tmp_path / "run", resumed, continued) == {"step": 2}
    np.testing.assert_allclose(losses(resumed, 2, continued), losses(model, 2, optimizer), rtol=1e-8)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shape", [(1, 2, 1), (1, 1, 2)])
def test_bfloat16_follows_the_float32_curve(shape, load):
    mesh = sw.init_mesh(shape, DIMS)
    narrow, wide = (load("llama", mesh, dtype=dtype, **SHARDED) for dtype in (sw.bfloat16, np.float32))
    np.testing.assert_allclose(losses(narrow, 3), losses(wide, 3), rtol=0.02)
    assert {param.dtype for param in narrow.parameters()} == {sw.bfloat16}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shape", [(1, 2, 1), (2, 1, 1)])
def test_a_compiled_step_follows_the_eager_curve(shape, load):
    curves = []
    for wrap in (lambda step: step, sw.compile):
        model = load("llama", mesh_of(shape), dropout=0.2)
        model.recomputes = True
        optimizer = sw.optim.AdamW(model.parameters())
        step = wrap(functools.partial(train_step, model, optimizer, micro_batches=2))
        for count in range(4):
            optimizer.lr = 0.01 * count
            curves.append(step(np.roll(TOKENS, count)).numpy(everywhere=True))
    np.testing.assert_allclose(curves[4:], curves[:4], rtol=1e-8)
    assert step.traces < 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", FAMILIES)
def test_export_gives_back_the_published_tensors(kind, load, tmp_path):
    export(load(kind, mesh_of((1, 1, 2))), tmp_path / f"{kind}{sw.rank()}", tmp_path / "out")
    np.testing.assert_equal(load_file(tmp_path / "out/model.safetensors"), reference.published_weights(kind))


def traffic(layers, shape, **options):
    """The transfers of the forward and of the backward pass."""
    config = Config(vocabulary=23, width=16, layers=layers, heads=4, hidden=32, context=8)
    model = spread(GPT2(config, sw.init_mesh(shape, DIMS)), **options)
    with sw.comm_log() as forward:
        loss = sw.cross_entropy(model(TOKENS[:, :-1]), TOKENS[:, 1:])
    with sw.comm_log() as backward:
        loss.backward()
    return forward, backward


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("options", "each_way"), [({}, {"all_reduce": 2}), (SEQUENCE, {"all_gather": 2, "reduce_scatter": 2})]
)
def test_collectives_of_a_tensor_parallel_block(options, each_way):
    shallow, deep = (traffic(layers, (1, 1, -1), **options) for layers in (1, 2))
    assert [more.counts - less.counts for less, more in zip(shallow, deep, strict=True)] == [each_way] * 2


@pytest.mark.ranks(2)
def test_neither_table_nor_logits_are_gathered():
    forward, backward = traffic(1, (1, 1, -1))
    # Beside the block's two: the lookup and the loss's two going forward, and the logits' going back.
    assert (forward.counts, backward.counts) == ({"all_reduce": 5}, {"all_reduce": 3})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "model_type is 'bert'"),
        ({"rope_scaling": {"factor": 8}}, "rope_scaling"),
        ({"intermediate_size": 11}, "does not fit config.json"),
        ({"num_hidden_layers": 3}, "layers.2"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(changes, message, load):
    with pytest.raises(sw.ShardwiseError, match=message):
        load("llama", sw.init_mesh(), changes)


def test_generation_stops_at_the_end_token_and_refuses_what_cannot_fit(load):
    model = load("gpt2", sw.init_mesh(), {"eos_token_id": greedy_tokens("gpt2")[0]})
    assert list(generate(model, [3, 1, 4], 4)) == []
    with pytest.raises(sw.ShardwiseError, match="16 in all"):
        next(generate(model, [3, 1, 4], 14))
