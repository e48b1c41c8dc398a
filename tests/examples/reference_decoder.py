"""GPT-2 and Llama in plain NumPy, on tensors named and laid out as they are published."""

import json

import numpy as np
from safetensors.numpy import save_file

CONFIGS = {
    "gpt2": {"vocab_size": 23, "n_embd": 12, "n_layer": 3, "n_head": 3, "n_positions": 16},
    "llama": {
        "vocab_size": 23,
        "hidden_size": 12,
        "num_hidden_layers": 2,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 4,
        "intermediate_size": 10,
        "max_position_embeddings": 16,
        "rope_theta": 100.0,
    },
}


def published_weights(kind):
    if kind == "gpt2":
        shapes = {"wte.weight": (23, 12), "wpe.weight": (16, 12), "ln_f.weight": (12,), "ln_f.bias": (12,)}
        layers = {"ln_1": (12,), "ln_2": (12,), "attn.c_attn": (12, 36), "attn.c_proj": (12, 12)}
        layers |= {"mlp.c_fc": (12, 48), "mlp.c_proj": (48, 12)}
        for block in range(3):
            for name, shape in layers.items():
                shapes |= {f"h.{block}.{name}.weight": shape, f"h.{block}.{name}.bias": shape[-1:]}
    else:
        shapes = {
            "model.embed_tokens.weight": (23, 12),
            "lm_head.weight": (23, 12),
            "model.norm.weight": (12,),
        }
        layers = {"input_layernorm": (12,), "post_attention_layernorm": (12,), "mlp.down_proj": (12, 10)}
        layers |= {"mlp.gate_proj": (10, 12), "mlp.up_proj": (10, 12), "self_attn.o_proj": (12, 36)}
        layers |= {"self_attn.q_proj": (36, 12), "self_attn.k_proj": (12, 12), "self_attn.v_proj": (12, 12)}
        shapes |= {
            f"model.layers.{b}.{name}.weight": shape for b in range(2) for name, shape in layers.items()
        }
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}


def publish(kind, folder, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": kind, **CONFIGS[kind], **changes}))
    save_file(published_weights(kind), folder / "model.safetensors")


def logits(kind, weights, ids):
    return (_gpt2 if kind == "gpt2" else _llama)(weights, ids)


def loss(kind, weights, tokens):
    scores = logits(kind, weights, tokens[:, :-1])
    right = np.take_along_axis(scores, tokens[:, 1:, None], -1)[..., 0]
    return (np.log(np.exp(scores).sum(-1)) - right).mean()


def _heads(x):
    return x.reshape(*x.shape[:2], -1, 4).transpose(0, 2, 1, 3)


def _attend(q, k, v):
    weights = np.tril(np.exp(q @ k.mT / 2))
    mixed = (weights / weights.sum(-1, keepdims=True) @ v).transpose(0, 2, 1, 3)
    return mixed.reshape(*mixed.shape[:2], -1)


def _gpt2(w, ids):
    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][ids] + w["wpe.weight"][: ids.shape[1]]
    for at in ("h.0", "h.1", "h.2"):
        qkv = np.split(linear(norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn"), 3, axis=-1)
        x = x + linear(_attend(*map(_heads, qkv)), f"{at}.attn.c_proj")
        h = linear(norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc")
        x = x + linear(h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))), f"{at}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def _llama(w, ids):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T

    def turned(x):
        pairs = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * np.outer(np.arange(ids.shape[1]), [1, 0.1]))
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    x = w["model.embed_tokens.weight"][ids]
    for at in ("model.layers.0", "model.layers.1"):
        q, k, v = (
            _heads(linear(norm(x, f"{at}.input_layernorm"), f"{at}.self_attn.{n}_proj")) for n in "qkv"
        )
        x = x + linear(_attend(turned(q), turned(k).repeat(3, 1), v.repeat(3, 1)), f"{at}.self_attn.o_proj")
        h = norm(x, f"{at}.post_attention_layernorm")
        gate = linear(h, f"{at}.mlp.gate_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, f"{at}.mlp.up_proj"), f"{at}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")
