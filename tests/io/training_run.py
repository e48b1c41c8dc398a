"""A small run with every kind of optimizer and generator state. Release 0.1 wrote `format_1_run` with it:

shardwise run -n 2 tests/io/training_run.py tests/io/format_1_run
"""

import sys

import numpy as np

import shardwise as sw
from shardwise import nn


class Run:
    def __init__(self, seed):
        self.mesh, self.rng = sw.init_mesh(), sw.random.default_rng([seed, 5])
        dtypes = (np.float32, sw.bfloat16, np.float32)
        self.layers = [nn.Linear(3, 2, self.mesh, dtype=dtype, rng=self.rng) for dtype in dtypes]
        self.optimizers = [
            sw.optim.AdamW(self.layers[0].named_parameters(), 0.1 * seed),
            sw.optim.AdamW(self.layers[1].named_parameters(), 0.001 * seed),
            sw.optim.SGD(self.layers[2].parameters(), 0.1 * seed, momentum=0.9),
        ]
        self.parts = [*self.layers, *self.optimizers, self.rng]

    def step(self):
        for layer, optimizer in zip(self.layers, self.optimizers, strict=True):
            for param in layer.parameters():
                (
                    param * self.rng.integers(-4, 5, param.shape, self.mesh).astype(param.dtype)
                ).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    def state(self):
        return [part.state_dict() for part in self.parts]


if __name__ == "__main__":
    run = Run(seed=1)
    run.step()
    run.step()
    before = run.state()
    run.step()
    sw.save(sys.argv[1], {"before": before, "after": run.state()})
