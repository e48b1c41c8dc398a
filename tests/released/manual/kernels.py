import numpy as np
import shardwise as sw

mesh, rng = sw.init_mesh(), sw.random.default_rng(0)
by_head = [sw.Shard(1)]
q = rng.normal((2, 9, 128, 64), mesh, by_head, dtype=np.float32, requires_grad=True)
k, v = (rng.normal((2, 3, 128, 64), mesh, by_head, dtype=np.float32) for _ in range(2))

out = sw.attention(q, k, v, causal=True)  # 9 query heads share 3 key-value heads
out = sw.dropout(sw.gelu(sw.layer_norm(out)), 0.1, rng=rng)
out.sum().backward()
assert out.placements == q.grad.placements == (sw.Shard(1),)
