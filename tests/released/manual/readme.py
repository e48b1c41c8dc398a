import numpy as np

import shardwise as sw
from shardwise import Shard

mesh = sw.init_mesh((-1, 1 if sw.world_size() % 2 else 2), ("dp", "vocab"))
rng = sw.random.default_rng(0)
vectors, output = (rng.normal((1000, 32), mesh, {"vocab": Shard(0)}, requires_grad=True) for _ in range(2))
optimizer = sw.optim.SGD([vectors, output], lr=5.0)
text = np.arange(258) * 7 % 1000
before, word, after = (sw.shard_tensor(text[i : i + 256], mesh, {"dp": Shard(0)}) for i in range(3))

for step in range(20):
    with sw.comm_log() as log:
        hidden = sw.add_n([sw.embedding(ids, vectors) for ids in (before, after)]) / 2
        loss = sw.cross_entropy(hidden @ output.T, word)  # the classes are never gathered
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

value = float(loss)  # collective: every rank asks
if sw.rank() == 0:
    print(f"loss {value:.3f}", log, sep="\n")  # each transfer, with its bytes and source line
