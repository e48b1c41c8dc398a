"""What is measured: the same seeded inputs for every contender."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.programs import PROGRAMS

RESHARD_SHAPES = {"4 KiB": (32, 32), "1.5 MiB": (512, 768), "64 MiB": (4096, 4096)}
RESHARDS = (("S0", "R"), ("P", "R"), ("P", "S0"), ("S0", "S1"))

BATCH, SEQUENCE, WIDTH, HEADS, HIDDEN, VOCABULARY = 4, 128, 768, 12, 3072, 50257
HEAD_SIZE = WIDTH // HEADS
LEARNING_RATE = 1e-4
MODEL, PROMPT_TOKENS, NEW_TOKENS = "distilbert/distilgpt2", 16, 32


def each_reshard(trial: Callable) -> dict[str, Callable]:
    """A contender's reshard works, from its function of a shape and two layouts."""
    return {
        f"reshard {size} {source}>{target}": partial(trial, shape, source, target)
        for size, shape in RESHARD_SHAPES.items()
        for source, target in RESHARDS
    }


def each_program(trial: Callable) -> dict[str, Callable]:
    return {name: partial(trial, program) for name, program in PROGRAMS.items()}


def normal(*shape: int, seed: int = 0, scale: float = 1.0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * np.float32(scale)


def ids(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(0, VOCABULARY, shape)


def small_operands() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two tensors to split by rows into 8 x 8 shards, and a matrix to replicate."""
    return normal(16, 8), normal(16, 8, seed=1), normal(8, 8)


def activations() -> tuple[np.ndarray, np.ndarray]:
    """A layer's input, and the gradient of its output."""
    return normal(BATCH, SEQUENCE, WIDTH), normal(BATCH, SEQUENCE, WIDTH, seed=1)


# Each weight's shape, and the axis that tensor parallelism splits.
MLP_WEIGHTS = {
    "w_in": ((WIDTH, HIDDEN), 1),
    "b_in": ((HIDDEN,), 0),
    "w_out": ((HIDDEN, WIDTH), 0),
    "b_out": ((WIDTH,), None),
}
BLOCK_WEIGHTS = {
    **MLP_WEIGHTS,
    **dict.fromkeys(("scale1", "shift1", "scale2", "shift2"), ((WIDTH,), None)),
    "w_qkv": ((WIDTH, 3, HEADS, HEAD_SIZE), 2),
    "w_proj": ((HEADS, HEAD_SIZE, WIDTH), 0),
}


def weights(table: dict) -> dict[str, np.ndarray]:
    return {
        name: normal(*shape, seed=seed, scale=0.02) + name.startswith("scale")
        for seed, (name, (shape, _)) in enumerate(table.items())
    }


def add_n_terms() -> list[np.ndarray]:
    return [normal(2048, 2048, seed=seed) for seed in range(8)]


def accumulation_operands() -> tuple[np.ndarray, np.ndarray]:
    """A micro-batch of 64 tokens, and its output's gradient, which is split by columns."""
    return normal(64, WIDTH), normal(64, HIDDEN)


def model_weights() -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {
        name.removeprefix("transformer."): w for name, w in stored.items() if not name.endswith(".attn.bias")
    }


def model_blocks(stored: dict[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """GPT-2's blocks, under the names and shapes of BLOCK_WEIGHTS."""
    layers = {
        "ln_1": "1",
        "ln_2": "2",
        "attn.c_attn": "qkv",
        "attn.c_proj": "proj",
        "mlp.c_fc": "in",
        "mlp.c_proj": "out",
    }
    for number in range(sum(name.endswith("ln_1.weight") for name in stored)):
        block = {}
        for layer, short in layers.items():
            weight, bias = (
                (f"scale{short}", f"shift{short}") if short.isdigit() else (f"w_{short}", f"b_{short}")
            )
            block[weight] = stored.pop(f"h.{number}.{layer}.weight").reshape(BLOCK_WEIGHTS[weight][0])
            block[bias] = stored.pop(f"h.{number}.{layer}.bias")
        yield {**block, "b_qkv": block["b_qkv"].reshape(3, HEADS, HEAD_SIZE)}


def summed(terms: list):
    """A sum with no temporaries, for libraries that have no add_n."""
    total = terms[0] + terms[1]
    for term in terms[2:]:
        total += term
    return total
