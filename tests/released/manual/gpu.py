import numpy as np
import shardwise as sw
from shardwise import Shard

mesh = sw.init_mesh()
x = sw.shard_tensor(np.ones((8, 4), np.float32), mesh, [Shard(0)], device="cuda")
w = sw.ones((4, 2), mesh, dtype=np.float32).to("cuda")
assert (x @ w).device == "cuda" and (x @ w).sum().item() == 64
