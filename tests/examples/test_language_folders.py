"""A model folder gives what transformers gives, or is refused by name."""

import json
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shardwise as sw
from shardwise.examples.language import Tokenizer, export, generate, load_pretrained
from tests.examples import reference_decoder as reference
from tests.examples.test_language_models import FAMILIES, TOKENS, greedy_tokens
from tests.support import assert_same

TABLE, HEAD, QUERY = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.self_attn.q_proj.weight"
LLAMA = reference.published_weights("llama")
TIED = {"tie_word_embeddings": True}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / str(sw.rank())).mkdir()
    return folder


def load(folder, settings=(), tensors=(), kind="llama"):
    """A tensor given as None is left out."""
    reference.publish(kind, folder, **dict(settings))
    weights = reference.published_weights(kind) | dict(tensors)
    save_file({name: a for name, a in weights.items() if a is not None}, folder / "model.safetensors")
    return load_pretrained(FAMILIES[kind], folder, sw.init_mesh((-1,), ("tp",)), dtype=np.float64).eval()


def assert_logits(model, weights):
    assert_same(model(TOKENS), reference.logits("llama", weights, TOKENS), 1e-6)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantization_config"),
        ({"rope_parameters": {"type": "linear", "factor": 2.0}}, {}, "rope_parameters.*linear"),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "rope_parameters.*yarn"),
        ({"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "dynamic"}}, {}, "dynamic"),
        ({"rope_theta": None}, {}, "rope_theta"),
        ({"is_causal": False}, {}, "is_causal"),
        ({"transformers_weights": "other.safetensors"}, {}, "transformers_weights"),
        ({"tie_word_embeddings": "false"}, {}, "'false' for tied"),
        ({"vocab_size": "23"}, {}, "'23' for vocabulary"),
        ({"hidden_size": 12.0}, {}, "12.0 for width"),
        ({"eos_token_id": "</s>"}, {}, "eos_token_id"),
        ({}, {QUERY: LLAMA[QUERY].astype(np.int8)}, "q_proj.weight has dtype int8"),
        ({}, {QUERY: LLAMA[QUERY].T.copy()}, r"q_proj.weight has shape \(12, 36\)"),
        ({}, {HEAD: None}, "no tensor lm_head"),
    ],
)
def test_what_would_change_the_result_is_refused(folder, settings, tensors, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        load(folder, settings, tensors)


@pytest.mark.parametrize(
    ("settings", "tensors"),
    [
        ({"rope_parameters": {"rope_type": "default"}}, {}),
        ({"rope_parameters": {"rope_theta": 100.0}, "rope_theta": 5.0}, {}),
        ({"rope_scaling": {"type": "default"}, "rope_parameters": {"rope_theta": 5.0}}, {}),
        ({"pretraining_tp": 2, "_name_or_path": "x", "quantization_config": None, "pad_token_id": -1}, {}),
        ({"sliding_window": 16, "top_p": 0.9}, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(2)}),
    ],
)
def test_other_spellings_of_one_model_load_quietly(folder, settings, tensors):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = load(folder, settings, tensors)
    assert_logits(model, LLAMA)


@pytest.mark.parametrize(
    ("settings", "tensors", "files", "name"),
    [
        ({"logit_scale": 2}, {}, {}, "logit_scale"),
        ({"rope_parameters": {"mystery": 2}}, {}, {}, "mystery"),
        ({}, {"lm_head.bias": np.ones(23)}, {}, "lm_head.bias"),
        (
            {},
            {},
            {"generation_config.json": {"repetition_penalty": 1.2, "num_beams": 1}},
            "repetition_penalty",
        ),
        ({}, {}, {"adapter_config.json": {}, "index.json": {}}, "adapter_config.json"),
    ],
)
def test_what_is_ignored_is_named(folder, settings, tensors, files, name):
    for file, contents in files.items():
        (folder / file).write_text(json.dumps(contents))
    with pytest.warns(UserWarning, match=f": {name}$"):
        model = load(folder, settings, tensors)
    assert_logits(model, LLAMA)


@pytest.mark.ranks(2)
def test_a_tied_config_beside_a_stored_head(folder, tmp_path):
    for tensors in ({HEAD: None}, {HEAD: LLAMA[TABLE]}, {HEAD: LLAMA[TABLE], TABLE: None}):
        model = load(folder, TIED, tensors)
        assert model.head is model.tokens
        assert_logits(model, LLAMA | {HEAD: LLAMA[TABLE]})
    head = LLAMA[TABLE].copy()
    head[-1, -1] += 1
    with pytest.warns(UserWarning, match="not tied"):
        model = load(folder, TIED, {HEAD: head})
    assert_logits(model, LLAMA | {HEAD: head})
    export(model, folder, tmp_path / "out")
    np.testing.assert_equal(load_file(tmp_path / "out/model.safetensors"), LLAMA | {HEAD: head})
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is False


def test_gpt2_with_a_head_of_its_own_and_the_names_that_all_models_share(folder):
    weights, settings = reference.published_weights("gpt2"), {"n_head": 2, "num_attention_heads": 3}
    with pytest.warns(UserWarning, match="not tied"):
        model = load(folder, settings, {HEAD: 2 * weights["wte.weight"]}, "gpt2")
    assert_same(model(TOKENS), 2 * reference.logits("gpt2", weights, TOKENS), 1e-6)


@pytest.mark.ranks(2)
def test_looking_up_the_padding_token_gives_no_gradient(folder):
    gradients, counts, padding = [], [], int(TOKENS[0, 0])
    for settings in ({}, {"pad_token_id": padding - 23}):
        model = load(folder, settings)
        with sw.comm_log() as log:
            sw.cross_entropy(model(TOKENS[:, :-1]), TOKENS[:, 1:]).backward()
        gradients.append(model.tokens.weight.grad.numpy())
        counts.append(log.counts)
    assert gradients[0][padding].all() and counts[0] == counts[1]
    gradients[0][padding] = 0
    np.testing.assert_allclose(*gradients, atol=1e-12)


def test_generation_obeys_its_own_config_and_refuses_to_pass_a_window(folder):
    tokens = greedy_tokens("llama")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [99, tokens[-1]]}))
    model = load(folder, {"eos_token_id": tokens[0], "sliding_window": 7})
    assert list(generate(model, [3, 1, 4], 4)) == tokens[: tokens.index(tokens[-1])] != []
    with pytest.raises(sw.ShardwiseError, match="sliding_window"):
        next(generate(model, [3, 1, 4], 5))


@pytest.mark.ranks(2)
def test_export_keeps_the_files_around_the_model(folder, tmp_path):
    (folder / "additional_chat_templates").mkdir()
    kept = ["chat_template.jinja", "generation_config.json", "special_tokens_map.json", "tokenizer.model"]
    kept.append("additional_chat_templates/tools.jinja")
    for name in (*kept, "pytorch_model.bin"):
        (folder / name).write_text(json.dumps({"_name": name}))
    export(load(folder), folder, tmp_path / "out")
    assert all((tmp_path / "out" / name).read_text() == (folder / name).read_text() for name in kept)
    assert len([path for path in (tmp_path / "out").rglob("*") if path.is_file()]) == len(kept) + 2


def test_a_tokenizer_neither_truncates_nor_pads(folder):
    pytest.importorskip("tokenizers")
    tokenizer = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 16, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 16}, "direction": "Right", "pad_id": 0, "pad_type_id": 0},
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "é": 1}, "unk_token": "?"},
    }
    tokenizer["padding"] |= {"pad_token": "?", "pad_to_multiple_of": None}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, ensure_ascii=False), encoding="utf-8-sig")
    for count in (3, 1000):
        assert Tokenizer(folder).encode("é " * count) == [1] * count
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"pre_tokenizer": {"type": "Unheard"}}))
    with pytest.raises(sw.io.FormatError, match="cannot read the tokenizer"):
        Tokenizer(folder)
