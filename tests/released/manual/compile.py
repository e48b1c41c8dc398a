import numpy as np

import shardwise as sw
from shardwise import Shard

mesh = sw.init_mesh((2, 2), ("dp", "tp"))
rng = sw.random.default_rng(0)
w1 = rng.normal((16, 64), mesh, {"tp": Shard(1)}) / 4
w2 = rng.normal((64, 4), mesh, {"tp": Shard(0)}) / 8
w1.requires_grad = w2.requires_grad = True
optimizer = sw.optim.AdamW([w1, w2], lr=0.01)


def loss_of(x, labels):
    return sw.cross_entropy(sw.dropout(sw.gelu(x @ w1), 0.1, rng=rng) @ w2, labels)


@sw.compile
def step(x, labels):
    loss = loss_of(x, labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


losses = []
for index in range(40):
    x = rng.normal((32, 16), mesh, {"dp": Shard(0)})
    labels = x[:, :4].argmax(axis=1)
    optimizer.lr *= 0.99
    losses.append(float(step(x, labels)))
assert losses[-1] < losses[0] / 2 and step.traces == 1


product = sw.compile(lambda x: np.tanh((x @ w1) @ w2))
with sw.no_grad():
    product(x)
assert product.program.op_counts == {"matmul": 2, "reshard": 1, "tanh": 1}
if sw.rank() == 0:
    print(product.program)


@sw.compile
def accumulate(x, labels):
    loss_of(x, labels).backward()


accumulate(x, labels)
assert accumulate.program.op_counts["fused_linear_param_grad_add"] == 0  # nothing to add to yet
accumulate(x, labels)
assert accumulate.program.op_counts["fused_linear_param_grad_add"] == 2
