"""The inputs that torch and shardwise are both given."""

from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_name("recorded.json")


def wave(*shape, rate):
    return np.sin(rate * np.arange(1, np.prod(shape) + 1) ** 2).reshape(shape)


LOGITS, LABELS, WEIGHT = 4 * wave(5, 3, rate=0.7), np.array([2, -100, 0, 1, 2]), np.array([0.5, 0.0, 2.25])
LOSSES = {
    f"{name}, {reduction}": options | {"reduction": reduction}
    for name, options in {
        "smoothed": {"label_smoothing": 0.1},
        "weighted": {"weight": WEIGHT},
        "smoothed and weighted": {"label_smoothing": 0.3, "weight": WEIGHT},
    }.items()
    for reduction in ("mean", "sum", "none")
}

PARAMS, STEPS = [wave(3, 2, rate=0.3), wave(5, rate=0.4), wave(1, rate=0.5)], 4
GROUPS = {
    "AdamW": ({"lr": 0.1, "weight_decay": 0.2}, {"weight_decay": 0.0, "betas": (0.5, 0.8), "lr": 0.02}),
    "SGD": ({"lr": 0.1, "weight_decay": 0.2}, {"momentum": 0.9, "nesterov": True}),
}


def optimizer(module, name, params):
    defaults, own = GROUPS[name]
    return getattr(module, name)([{"params": params[:1]}, {"params": params[1:], **own}], **defaults)


def step(optimizer, params):
    sum(((param - 2) ** 3).sum() for param in params).backward()
    optimizer.step()
    optimizer.zero_grad()
    for group in optimizer.param_groups:
        group["lr"] *= 0.5


# Each rank's term is exact in float32, and not in float16.
INPUTS, SLOPES = (np.float32(np.round(256 * wave(4, size, rate=0.9 + size)) / 256) for size in (3, 2))
