import numpy as np

import shardwise as sw
from shardwise import Replicate, Shard, nn


class MLP(nn.Module):
    def __init__(self, mesh):
        self.norm = nn.LayerNorm(32, mesh)
        self.up = nn.Linear(32, 128, mesh)
        self.down = nn.Linear(128, 32, mesh)

    def forward(self, x):
        return x + self.down(sw.gelu(self.up(self.norm(x))))


mesh = sw.init_mesh((2, 2), ("dp", "tp"))
model = MLP(mesh)


nn.parallelize(
    model, {"up.weight": {"tp": Shard(1)}, "up.bias": {"tp": Shard(0)}, "down.weight": {"tp": Shard(0)}}
)


optimizer = sw.optim.AdamW(model.named_parameters(), lr=1e-3)
x = sw.random.default_rng(0).normal((8, 6, 32), mesh, {"dp": Shard(0)}, dtype=np.float32)
for step in range(3):
    optimizer.lr = 1e-3 * (1 - step / 3)
    loss = (model(x) ** 2).mean()
    loss.backward()
    norm = sw.optim.clip_grad_norm(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


nn.parallelize(model, {"norm:output": {"tp": Replicate()}, "down:output": {"tp": Shard(1)}})
with sw.comm_log() as log:
    model(x.reshard({"dp": Shard(0), "tp": Shard(1)}))
assert log.counts == {"all_gather": 1, "reduce_scatter": 1}


with nn.unfilled():
    large = MLP(mesh)
nn.fully_shard(large, "dp")
nn.initialize(large, sw.random.default_rng(0))
assert large.up.weight.local.shape == (16, 128)


meshes = [mesh.submesh(dp=stage) for stage in range(2)]
pipeline = nn.Pipeline([(stage, MLP(stage)) for stage in meshes])
batches = [sw.ones((2, 32), meshes[0], dtype=np.float32) for _ in range(4)]
loss = pipeline.backward(batches, batches, lambda output, target: ((output - target) ** 2).mean())
print(loss.numpy(everywhere=True))
