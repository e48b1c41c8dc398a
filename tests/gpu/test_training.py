"""Whole programs on the device give what they give on the host, and a step never makes the host wait."""

import dataclasses
import sys

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from shardwise.backend import devices
from shardwise.examples import conjugate_gradient, randomized_svd, word_vectors
from shardwise.examples.gpt2 import GPT2
from shardwise.examples.language import Config, generate, resume, save_run, spread, train_step
from shardwise.examples.llama import Llama
from tests.support import assert_same, sample

TOKENS = np.random.default_rng(1).integers(0, 24, (4, 5))
TINY = Config(vocabulary=24, width=16, layers=1, heads=4, hidden=32, context=8, residual_dropout=0.2)
CONFIGS = {GPT2: TINY, Llama: dataclasses.replace(TINY, kv_heads=2, rotary_base=100.0, attention_dropout=0.2)}


def trainer(family, device, shape=(1, 1), dtype=np.float32, **options):
    mesh = sw.init_mesh((1, *shape), ("pp", "dp", "tp"))
    model = spread(family(CONFIGS[family], mesh, dtype=dtype, device=device), **options)
    return model, sw.optim.AdamW(model.named_parameters(), 0.01, weight_decay=0.1)


def losses(model, optimizer, steps=3):
    return [train_step(model, optimizer, TOKENS, micro_batches=2).item() for _ in range(steps)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "shape", "options"),
    [(GPT2, (1, 2), {"sequence_parallel": True}), (Llama, (2, 1), {"fully_sharded": True})],
)
def test_language_models_train_and_generate_as_on_the_host(cupy, family, shape, options):
    host, device = (trainer(family, name, shape, **options) for name in ("cpu", "cuda"))
    np.testing.assert_allclose(losses(*device), losses(*host), rtol=1e-3)
    assert list(generate(device[0], [3, 1], 3)) == list(generate(host[0], [3, 1], 3))


@pytest.mark.slow
def test_bfloat16_follows_the_host(cupy):
    if devices.cupy_major_version() < 14:
        pytest.skip("bfloat16 needs CuPy 14")
    host, device = (losses(*trainer(GPT2, name, dtype=sw.bfloat16)) for name in ("cpu", "cuda"))
    np.testing.assert_allclose(device, host, rtol=0.02)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shape", [(1, 2), (2, 1)])
def test_the_host_never_waits_in_a_step_over_nccl(pretend, shape):
    gpu = pretend(count=2)
    model, optimizer = trainer(GPT2, "cuda", shape, sw.bfloat16)
    gpu.waits.clear()
    train_step(model, optimizer, TOKENS, micro_batches=2)
    assert gpu.waits == []
    fused = {"normalize", "activate", "weigh", "row_terms", "look_up", "add_to_rows", "update"}
    assert {*fused, "normalize_gradient", "activate_gradient", "logits_gradient"} <= set(gpu.calls)
    assert gpu.calls["update"] == len(model.parameters())


def compiled_trainer(device):
    model, optimizer = trainer(GPT2, device, (-1, 1))

    @sw.compile
    def step(ids, labels):
        loss = sw.cross_entropy(model(ids), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    mesh = model.tokens.weight.mesh
    batch = [sw.shard_tensor(ids, mesh, {"dp": Shard(0)}, device=device) for ids in (TOKENS, TOKENS[::-1])]
    return lambda: step(*batch)


@pytest.mark.ranks(2)
def test_a_compiled_step_runs_as_on_the_host(cupy):
    host, device = map(compiled_trainer, ("cpu", "cuda"))
    np.testing.assert_allclose(*([step().item() for _ in range(4)] for step in (device, host)), rtol=1e-3)


@pytest.mark.ranks(2)
def test_the_host_never_waits_in_a_compiled_step(pretend):
    gpu = pretend(count=2)
    step = compiled_trainer("cuda")
    gpu.waits.clear()
    first, *_, last = [step() for _ in range(4)]
    assert gpu.waits == []
    assert last.item() < first.item()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sparse", [False, True])
def test_sgd_on_an_embedding(cupy, mesh, sparse):
    def trained(device):
        table = sw.shard_tensor(sample((24, 4)), mesh, [Shard(0)], requires_grad=True, device=device)
        optimizer = sw.optim.SGD([table], 0.1, momentum=0.9)
        for ids in TOKENS:
            (sw.embedding(ids, table, padding_idx=0, sparse=sparse) ** 2).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return table

    assert_same(trained("cuda"), trained("cpu").numpy())


@pytest.mark.ranks(2)
def test_one_seed_draws_the_same_on_both_devices(cupy, mesh):
    host, device = sw.random.default_rng(7), sw.random.default_rng(7)
    where = (5, 7), mesh, [Shard(1)]
    for draw in (
        lambda rng, **on: rng.integers(3, 1000, *where, **on),
        lambda rng, **on: rng.uniform(*where, **on),
    ):
        assert np.array_equal(draw(device, device="cuda").numpy(), draw(host).numpy())
    assert_same(device.normal(*where, device="cuda"), host.normal(*where).numpy())


@pytest.mark.ranks(2)
def test_a_run_continues_from_a_checkpoint(cupy, tmp_path):
    running, resumed = trainer(GPT2, "cuda", (2, 1)), trainer(GPT2, "cuda", (1, 2))
    losses(*running, 1)
    save_run(tmp_path / "run", *running, {})
    resume(tmp_path / "run", *resumed)
    np.testing.assert_allclose(losses(*resumed, 2), losses(*running, 2), rtol=1e-3)


@pytest.mark.ranks(2)
def test_array_files(cupy, mesh, tmp_path):
    whole = sample((5, 3), np.float16)
    x = sw.shard_tensor(whole, mesh, [Shard(1)], device="cuda")
    sw.save_npy(tmp_path / "x.npy", x)
    sw.save(tmp_path / "both", {"x": x, "plain": cupy.asarray(whole)})
    saved = sw.load(tmp_path / "both", mesh, {"x": [Shard(0)]}, device="cuda")
    for loaded in (sw.load_npy(tmp_path / "x.npy", mesh, [Shard(0)], device="cuda"), saved["x"]):
        assert loaded.device == "cuda"
        assert np.array_equal(loaded.numpy(), whole)
    assert np.array_equal(saved["plain"], whole)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("example", "options"), [(conjugate_gradient, "--size 12"), (randomized_svd, "--rows 60 --columns 40")]
)
def test_the_linear_algebra_examples(cupy, capsys, example, options):
    def errors(device):
        example.main([*options.split(), "--device", device])
        return [line for line in capsys.readouterr().out.splitlines() if "error" in line]

    on_device = errors("cuda")
    assert on_device == errors("cpu")
    assert len(on_device) == (sw.rank() == 0)


def test_the_word_vector_example(cupy, monkeypatch, tmp_path):
    def vectors(device):
        options = f"--steps 3 --batch 16 --width 8 --vocabulary 40 --device {device} --save"
        monkeypatch.setattr(sys, "argv", ["word_vectors", *options.split(), str(tmp_path / device)])
        word_vectors.main()
        return np.loadtxt(tmp_path / device, skiprows=1, usecols=range(1, 9))

    np.testing.assert_allclose(vectors("cuda"), vectors("cpu"), atol=1e-3)
