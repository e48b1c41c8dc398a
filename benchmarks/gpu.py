"""shardwise against eager PyTorch on one GPU, in one process: `make bench-gpu`.

Both start from the same numbers, and their first results must agree. Then they take turns, and the medians
are compared. `--device cpu --small` tries the script itself without a GPU.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import shardwise as sw
from shardwise.backend import devices
from shardwise.examples.gpt2 import GPT2
from shardwise.examples.language import Config

try:
    import torch
    from torch.nn import functional
except ImportError:
    sys.exit("this comparison needs PyTorch built for CUDA; see https://pytorch.org/get-started/locally/")

ROUNDS, STEPS_IN_A_ROUND = 7, 10
LEARNING_RATE = 1e-4

Step = Callable[[], Any]


class Contest:
    """Each work gives our step and PyTorch's. A step returns its product or its loss."""

    def __init__(self, device: str, small: bool) -> None:
        self.device, self.small = device, small
        self.mesh, self.rng = sw.init_mesh(), np.random.default_rng(0)
        self.half = sw.bfloat16 if device == "cpu" or devices.cupy_major_version() >= 14 else np.dtype("f2")

    def random(self, *shape: int, scale: float = 1.0, learned: bool = False) -> tuple[Any, Any]:
        values = (self.rng.standard_normal(shape, np.float32) * scale).astype(self.half)
        ours = sw.shard_tensor(values, self.mesh, device=self.device, requires_grad=learned)
        return ours, self.for_torch(ours)

    def for_torch(self, ours: sw.DistTensor) -> Any:
        values = torch.from_numpy(ours.numpy().astype(np.float32))
        return values.to(self.device, getattr(torch, ours.dtype.name)).requires_grad_(ours.requires_grad)

    def matmul(self) -> tuple[Step, Step]:
        size = 64 if self.small else 8192
        (x, torch_x), (y, torch_y) = self.random(size, size), self.random(size, size, scale=size**-0.5)
        return lambda: x @ y, lambda: torch_x @ torch_y

    def mlp_step(self) -> tuple[Step, Step]:
        tokens, width = (32, 16) if self.small else (8192, 4096)
        x, torch_x = self.random(tokens, width)
        up, torch_up = self.random(width, 4 * width, scale=width**-0.5, learned=True)
        down, torch_down = self.random(4 * width, width, scale=width**-0.5, learned=True)

        def ours() -> Any:
            y = sw.gelu(x @ up, approximate=True) @ down
            return (y * y).mean()

        def theirs() -> Any:
            y = functional.gelu(torch_x @ torch_up, approximate="tanh") @ torch_down
            return (y * y).mean()

        return _steps(ours, [up, down], theirs, [torch_up, torch_down])

    def distilgpt2_step(self) -> tuple[Step, Step]:
        """The published model's shapes, in float32, with random weights and no dropout."""
        config = Config(vocabulary=50257, width=768, layers=6, heads=12, hidden=3072, context=512)
        if self.small:
            config = Config(vocabulary=50, width=16, layers=2, heads=4, hidden=32, context=8)
        model = GPT2(config, self.mesh, device=self.device)
        weights = {name: self.for_torch(param) for name, param in model.named_parameters()}
        batch = self.rng.integers(0, config.vocabulary, (2, 8, config.context))
        ids, labels = (sw.shard_tensor(part, self.mesh, device=self.device) for part in batch)
        torch_ids, torch_labels = torch.from_numpy(batch).to(self.device)

        def theirs() -> Any:
            logits = _torch_gpt2(weights, config, torch_ids)
            return functional.cross_entropy(logits.flatten(0, 1), torch_labels.flatten())

        return _steps(
            lambda: sw.cross_entropy(model(ids), labels), model.parameters(), theirs, [*weights.values()]
        )

    def seconds(self, step: Step) -> float:
        # This waits for the whole device, so for CuPy's work too.
        finish = torch.cuda.synchronize if self.device == "cuda" else torch.cpu.synchronize
        finish()
        start = time.perf_counter()
        for _ in range(STEPS_IN_A_ROUND):
            step()
        finish()
        return (time.perf_counter() - start) / STEPS_IN_A_ROUND


def _steps(ours: Step, params: list[Any], theirs: Step, torch_params: list[Any]) -> tuple[Step, Step]:
    def step(loss_of: Step, optimizer: Any) -> Any:
        loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    optimizer = sw.optim.AdamW(params, LEARNING_RATE, weight_decay=0.01)
    torch_optimizer = torch.optim.AdamW(torch_params, LEARNING_RATE, weight_decay=0.01, fused=True)
    return lambda: step(ours, optimizer), lambda: step(theirs, torch_optimizer)


def _torch_gpt2(weights: dict[str, Any], config: Config, ids: Any) -> Any:
    def linear(name: str, x: Any) -> Any:
        matrix = weights[f"{name}.weight"].reshape(x.shape[-1], -1)
        return functional.linear(x, matrix.T, weights[f"{name}.bias"].flatten())

    def norm(name: str, x: Any) -> Any:
        return functional.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    x = functional.embedding(ids, weights["tokens.weight"]) + weights["positions.weight"]
    for block in (f"blocks.{index}" for index in range(config.layers)):
        normal = norm(f"{block}.attention_norm", x)
        heads = (
            linear(f"{block}.attention.{part}", normal).unflatten(-1, (config.heads, -1)).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + linear(f"{block}.attention.output", mixed.transpose(1, 2).flatten(2))
        hidden = linear(f"{block}.mlp.up", norm(f"{block}.mlp_norm", x))
        x = x + linear(f"{block}.mlp.down", functional.gelu(hidden, approximate="tanh"))
    return functional.linear(norm("norm", x), weights["tokens.weight"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, whose timings mean nothing")
    options = parser.parse_args()
    try:
        devices.module_for(options.device)
    except sw.ShardwiseError as error:
        sys.exit(str(error))
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU; install a build for CUDA")
    contest = Contest(options.device, options.small)
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{hardware}, PyTorch {torch.__version__}; matmul and mlp_step in {contest.half}")
    print(f"{'work':<16}{'shardwise ms':>14}{'PyTorch ms':>12}{'ratio':>8}{'target':>8}")
    for work, target in ((contest.matmul, 1.03), (contest.mlp_step, 1.0), (contest.distilgpt2_step, 1.25)):
        ours, theirs = steps = work()
        found, expected = ours().numpy().astype(np.float32), theirs().float().cpu().numpy()
        if not np.linalg.norm(found - expected) <= 0.02 * np.linalg.norm(expected):
            sys.exit(f"{work.__name__}: the results differ, so the times would not be comparable")
        rounds = [[contest.seconds(step) for step in steps] for _ in range(ROUNDS)]
        mine, other = (1e3 * statistics.median(samples) for samples in zip(*rounds, strict=True))
        print(f"{work.__name__:<16}{mine:>14.2f}{other:>12.2f}{mine / other:>8.2f}{target:>8.2f}", flush=True)


if __name__ == "__main__":
    main()
