import numpy as np

import shardwise as sw
from shardwise import Replicate, Shard
from shardwise.examples.gpt2 import GPT2
from shardwise.examples.language import Config, spread
from shardwise.examples.llama import Llama


def training_step(model):
    optimizer = sw.optim.AdamW(model.parameters())

    def step(ids, labels):
        loss = sw.cross_entropy(model(ids), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


mesh = sw.ProcessMesh(np.arange(1024).reshape(128, 8), ("dp", "tp"))
config = Config(
    vocabulary=128256, width=8192, layers=80, heads=64, kv_heads=8, hidden=28672,
    context=8192, rotary_base=5e5, tied=False,
)  # fmt: skip
with sw.shapes_only():
    model = spread(Llama(config, mesh, dtype=sw.bfloat16), sequence_parallel=True, fully_sharded=True)
    step = training_step(model)
    ids = sw.zeros((128, 4096), mesh, {"dp": Shard(0)}, dtype=int)
print(sw.explain(step, ids, ids))


line = sw.ProcessMesh([0, 1, 2, 3], ("tp",))
with sw.shapes_only():
    x = sw.zeros((8, 16), line)
    w1 = sw.zeros((16, 64), line, [Shard(1)])
    w2 = sw.zeros((64, 16), line)
    ids, table = sw.zeros((8,), line, dtype=int), sw.zeros((100, 16), line)

plan = sw.complete(lambda x: sw.gelu(x @ w1) @ w2, x)
assert plan[w2] == (Shard(0),)

plan = sw.complete(lambda ids, table: sw.annotate(sw.embedding(ids, table), [Shard(0)]), ids, table)
assert plan.args == ((Shard(0),), (Replicate(),))


grid = sw.ProcessMesh([[0, 1], [2, 3]], ("dp", "tp"))
distilgpt2 = Config(vocabulary=50257, width=768, layers=6, heads=12, hidden=3072, context=1024)
with sw.shapes_only():
    model = GPT2(distilgpt2, grid)
    step, by_hand = training_step(model), training_step(spread(GPT2(distilgpt2, grid)))
    ids = sw.zeros((8, 128), grid, {"dp": Shard(0)}, dtype=int)

plan = sw.auto_shard(step, ids, ids)
mlp = model.blocks[0].mlp
assert (plan[mlp.up.weight], plan[mlp.down.weight]) == ((Shard(1),) * 2, (Shard(0),) * 2)
assert plan.explanation.seconds() <= sw.explain(by_hand, ids, ids).seconds()
